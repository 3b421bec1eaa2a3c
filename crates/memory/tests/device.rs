//! Streams, events and pins, on a device whose work runs late.

use std::sync::mpsc;
use std::time::Duration;

use proptest::prelude::*;
use tensorweir_memory::device::simulated::{self, Behaviour};
use tensorweir_memory::device::{Grid, Span};
use tensorweir_memory::{Device, ErrorKind, Event, Memory, Stream, ledger, pool};

fn numbered(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

fn holding(stream: &mut Stream, bytes: &[u8]) -> Memory {
    let memory = stream.device().allocate(bytes.len(), "test").unwrap();
    stream.upload(&memory, bytes).unwrap();
    memory
}

/// Holds a stream up until the result is dropped.
fn stall(stream: &Stream) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel();
    simulated::run(stream, &[], move |_| _ = released.recv());
    release
}

fn device_bytes(device: Device) -> u64 {
    let rows = ledger::usage().unwrap().rows.into_iter();
    rows.filter(|row| row.device == device.to_string()).map(|row| row.used).sum()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn scattered_copies_move_exactly_their_bytes(
        size in 1..40_000u64,
        gaps in [0..40u64, 0..40u64, 0..40u64],
        order in Just((0..9u64).collect::<Vec<_>>()).prop_shuffle(),
        count in 0..9usize,
        as_spans: bool,
        on_host: bool,
    ) {
        let device = if on_host { Device::Cpu } else { Device::Simulated(1 << 20) };
        let (mut stream, len) = (device.stream().unwrap(), 9 * (size as usize + 80));
        let from = [0, 1].map(|pair| holding(&mut stream, &numbered(len + 1)[pair..][..len]));
        let to = [0, 1].map(|_| holding(&mut stream, &vec![0; len]));
        let in_order: Vec<_> = (0..count as u64).collect();
        let (to_stride, from_stride, offset) = (size + gaps[0], size + gaps[1], gaps[2]);
        let spans = (0..2 * count).map(|index| Span {
            to: (index / count, order[index % count] * to_stride + offset),
            from: (index / count, in_order[index % count] * from_stride),
            len_bytes: size,
        });
        if as_spans {
            stream.copy_spans(&to, &from, spans.clone()).unwrap();
        } else {
            let grid = |memories, indices, stride_bytes, offset_bytes| {
                Grid { memories, indices, stride_bytes, offset_bytes }
            };
            let to = grid(&to, &order[..count], to_stride, offset);
            stream.copy_blocks(to, grid(&from, &in_order, from_stride, 0), size).unwrap();
        }
        let (source, mut expected) = (numbered(len + 1), [vec![0; len], vec![0; len]]);
        for Span { to: (pair, to), from: (_, from), len_bytes } in spans {
            let bytes = &source[pair + from as usize..][..len_bytes as usize];
            expected[pair][to as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        prop_assert!(to.map(|memory| stream.download(&memory).unwrap()) == expected);
    }
}

#[test]
fn a_piece_outside_its_memory_is_refused_and_nothing_moves() {
    let mut stream = simulated::new(Behaviour::default()).stream().unwrap();
    let (to, from) = ([holding(&mut stream, &[0; 64])], [holding(&mut stream, &[1; 64])]);
    for indices in [[0, 4], [0, 1 << 32], [0, u64::MAX]] {
        let grid =
            |memories, indices| Grid { memories, indices, stride_bytes: 16, offset_bytes: 0 };
        let refusal =
            stream.copy_blocks(grid(&to, &indices), grid(&from, &[0, 1]), 16).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
    }
    let spans = [0, 49].map(|at| Span { to: (0, 0), from: (0, at), len_bytes: 16 });
    assert!(stream.copy_spans(&to, &from, spans.into_iter()).is_err());
    assert_eq!(stream.download(&to[0]).unwrap(), [0; 64]);
}

#[test]
fn memory_lives_until_the_work_that_needs_it_has_run() {
    let device = simulated::new(Behaviour::default());
    let mut stream = device.stream().unwrap();
    let (release, memory) = (stall(&stream), device.allocate(4096, "test").unwrap());
    stream.fill(&memory, 1).unwrap();
    let mut watching = stream.clone();
    drop((memory, stream));
    assert_eq!(device_bytes(device), 4096);
    drop(release);
    watching.finish().unwrap();
    let is_freed = || {
        std::thread::sleep(Duration::from_millis(1));
        device_bytes(device) == 0
    };
    assert!((0..30_000).any(|_| is_freed()));
}

#[test]
fn a_stream_that_waits_for_an_event_sees_the_work_before_it() {
    let device = simulated::new(Behaviour::default());
    let (mut first, mut second) = (device.stream().unwrap(), device.stream().unwrap());
    let (release, memory) = (stall(&first), device.allocate(16, "test").unwrap());
    first.fill(&memory, 7).unwrap();
    let filled = first.record().unwrap();
    second.wait(&filled).unwrap();
    let (told, tells) = mpsc::channel();
    Event::after_all(vec![second.record().unwrap()], move |outcome| told.send(outcome).unwrap());
    assert!(tells.recv_timeout(Duration::from_millis(20)).is_err() && filled.poll().is_none());
    drop(release);
    tells.recv().unwrap().unwrap();
    assert_eq!(second.download(&memory).unwrap(), [7; 16]);
}

#[test]
fn a_failed_device_fails_its_events_and_lets_go_of_their_memory() {
    let device = simulated::new(Behaviour::default());
    let mut stream = device.stream().unwrap();
    let (release, memory) = (stall(&stream), device.allocate(16, "test").unwrap());
    stream.copy(&memory, &Memory::from(vec![1; 16])).unwrap();
    let event = stream.record().unwrap();
    simulated::change(device, |it| it.has_failed = true);
    drop((release, memory));
    assert_eq!(event.wait().unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(device_bytes(device), 0);
}

#[test]
fn a_full_device_refuses_and_counts_nothing() {
    let device = simulated::new(Behaviour { capacity_bytes: 1 << 20, ..Behaviour::default() });
    assert_eq!(device.allocate(2 << 20, "test").unwrap_err().kind(), ErrorKind::Resource);
    assert_eq!(device_bytes(device), 0);
}

#[test]
fn a_slab_that_cannot_be_pinned_is_given_back_for_the_drivers_own_memory() {
    let device = simulated::new(Behaviour { refuses_pins: true, ..Behaviour::default() });
    // Too large to share a slab with another test.
    let memory = device.allocate_pinned(300 << 20, "fallback").unwrap();
    assert!(memory.slab().is_none() && device.reaches(&memory));
    let rows = ledger::usage().unwrap().rows;
    let holds = |row: &&ledger::UsageRow| row.holders.iter().any(|(name, _)| name == "fallback");
    let held: Vec<_> = rows.iter().filter(holds).map(|row| row.resource).collect();
    assert_eq!(held, [ledger::Resource::LockedBytes]);
    assert!(
        rows.iter().all(|row| row.resource != ledger::Resource::PoolBytes || row.used < 300 << 20)
    );
}

#[test]
fn kernels_reach_pool_memory_once_it_is_pinned_and_plain_memory_never() {
    let device = simulated::new(Behaviour::default());
    assert!(device.prepare(&pool::allocate(4096, "test").unwrap()));
    assert!(!device.prepare(&Memory::from(vec![0; 4096])));
}

#[test]
fn names_of_devices_are_read_as_torch_writes_them() {
    for (name, device) in
        [("cpu", Device::Cpu), (" CUDA ", Device::Cuda(0)), ("cuda:3", Device::Cuda(3))]
    {
        assert_eq!(name.parse::<Device>().unwrap(), device);
    }
    for name in ["", "gpu", "cuda:-1", "cuda:", "mps"] {
        assert_eq!(name.parse::<Device>().unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(Device::Cuda(999).check().unwrap_err().kind(), ErrorKind::Device);
}
