//! The pool and its ledger, as their callers see them.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Barrier;

use tensorweir_memory::ledger::{self, Resource};
use tensorweir_memory::{ErrorKind, Lock, Memory, SharedFile, map_shared, pool};

/// The pool and the ledger belong to the process, so these tests take turns.
static TURN: Lock<()> = Lock::new(());

fn used_bytes() -> u64 {
    ledger::usage().unwrap().used(Resource::PoolBytes)
}

fn held_bytes(holder: &str) -> u64 {
    let rows = ledger::usage().unwrap().rows.into_iter();
    let pool = rows.filter(|row| row.resource == Resource::PoolBytes).flat_map(|row| row.holders);
    pool.filter(|(name, _)| name == holder).map(|(_, held)| held).sum()
}

/// Allocates and frees at random, with `live` holding every thread's address ranges.
fn churn(thread: u8, live: &Lock<BTreeMap<usize, usize>>) {
    let (holder, mut state) = (format!("thread {thread}"), u64::from(thread));
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    let free = |memory: Memory| {
        assert!(memory.to_vec() == vec![thread; memory.len_bytes()], "another thread wrote here");
        live.lock().remove(&(memory.as_ptr() as usize));
    };
    let mut own = Vec::new();
    for _ in 0..1500 {
        if below(40) < own.len() {
            free(own.swap_remove(below(own.len())));
        } else if below(100) == 0 {
            pool::trim();
        } else {
            let bound = 1 << below(23);
            let memory = pool::allocate(below(bound), &holder).unwrap();
            let start = memory.as_ptr() as usize;
            let (end, mut live) = (start + memory.len_bytes().max(1), live.lock());
            assert!(live.range(..end).next_back().is_none_or(|(_, &other)| other <= start));
            live.insert(start, end);
            drop(live);
            assert!(start.is_multiple_of(64) && memory.slab().is_some());
            memory.fill(thread);
            own.push(memory);
        }
        let asked: u64 = own.iter().map(|memory| memory.len_bytes() as u64).sum();
        assert!((asked..=asked + 256 * own.len() as u64).contains(&held_bytes(&holder)));
        for row in ledger::usage().unwrap().rows {
            assert_eq!(row.used, row.holders.iter().map(|(_, held)| held).sum::<u64>());
            assert!(row.used <= row.peak);
        }
    }
    own.into_iter().for_each(free);
}

#[test]
fn allocations_of_several_threads_never_overlap_and_the_ledger_balances() {
    let (_turn, live, start) = (TURN.lock(), &Lock::default(), &Barrier::new(4));
    std::thread::scope(|scope| {
        for thread in 1..=4 {
            scope.spawn(move || {
                start.wait();
                churn(thread, live);
            });
        }
    });
    pool::trim();
    assert!(ledger::usage().unwrap().rows.iter().all(|row| row.used == 0));
}

#[test]
fn a_slice_keeps_its_allocation_and_a_small_one_commits_little() {
    let _turn = TURN.lock();
    pool::trim();
    let slice = pool::allocate(4096, "parent").unwrap().slice(8..16).unwrap();
    pool::trim();
    assert_eq!(held_bytes("parent"), 4096);
    assert!(used_bytes() <= 16 << 20);
    drop(slice);
    pool::trim();
    assert_eq!(used_bytes(), 0);
}

#[test]
fn a_refusal_names_the_holder_and_takes_nothing() {
    let _turn = TURN.lock();
    pool::trim();
    let held = pool::allocate(4 << 20, "weights").unwrap();
    let before = used_bytes();
    ledger::set_limit(Resource::PoolBytes, Some(before));
    let refused = pool::allocate(before as usize, "staging");
    let after = used_bytes();
    drop(held);
    let granted = pool::allocate(before as usize, "staging");
    ledger::set_limit(Resource::PoolBytes, None);

    let refusal = refused.unwrap_err();
    assert_eq!((refusal.kind(), after), (ErrorKind::Resource, before));
    assert!(refusal.to_string().contains("held by \"weights\": 4 MiB"), "{refusal}");
    granted.unwrap();
    assert_eq!(pool::allocate(usize::MAX, "all").unwrap_err().kind(), ErrorKind::Resource);
}

/// Each new slab first asks for reserved huge pages, and that `mmap` usually fails.
#[test]
fn making_slabs_never_unmaps_the_memory_of_another_thread() {
    let _turn = TURN.lock();
    std::thread::scope(|scope| {
        let growing = scope.spawn(|| {
            for _ in 0..2000 {
                drop(pool::allocate(1, "slab").unwrap());
                pool::trim();
            }
        });
        while !growing.is_finished() {
            let file = SharedFile::new("neighbour", 4096).unwrap();
            let neighbours = [(); 8].map(|()| map_shared(file.as_fd()).unwrap());
            neighbours[0].fill(7);
            assert!(neighbours.iter().all(|memory| memory.to_vec() == [7; 4096]));
        }
    });
}
