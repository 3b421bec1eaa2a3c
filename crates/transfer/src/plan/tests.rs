//! Plans against a model that lists every byte's source and destination.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tensorweir_memory::{Memory, SpanList, Stores};

use super::*;
use crate::Tensor;
use crate::handle::{Layout, Ticket};
use crate::identity::{EngineId, Origin, Space};

/// A selection in plain numbers. Here and below, each pair is remote, then local.
#[derive(Clone, Debug)]
enum Chosen {
    Whole,
    Blocks { size: u64, strides: [u64; 2], offsets: [u64; 2], indices: Vec<[u64; 2]> },
    Spans(Vec<([u64; 2], u64)>),
}

/// An operation on tensors that are ranges of an address space.
#[derive(Clone, Debug)]
struct Sketch {
    is_write: bool,
    /// 0 is this process. 1 is another, whose addresses are the same numbers.
    remote_space: usize,
    tensors: Vec<[Range<usize>; 2]>,
    chosen: Chosen,
}

/// A space, and an address in it.
type Byte = (usize, usize);

impl Sketch {
    /// The offsets and the length of each piece of a tensor.
    fn pieces(&self, tensor_bytes: usize) -> Vec<([u128; 2], u128)> {
        let wide = u128::from;
        match &self.chosen {
            Chosen::Whole => vec![([0, 0], tensor_bytes as u128)],
            Chosen::Blocks { size, strides, offsets, indices } => {
                let start =
                    |index, side: usize| wide(index) * wide(strides[side]) + wide(offsets[side]);
                indices.iter().map(|&[r, l]| ([start(r, 0), start(l, 1)], wide(*size))).collect()
            }
            Chosen::Spans(spans) => {
                spans.iter().map(|&(at, len)| (at.map(wide), wide(len))).collect()
            }
        }
    }

    fn selection(&self) -> Selection {
        match &self.chosen {
            Chosen::Whole => Selection::Whole,
            Chosen::Blocks { size, strides, offsets, indices } => {
                let (remote, local): (Vec<_>, Vec<_>) =
                    indices.iter().map(|&[r, l]| (r, l)).unzip();
                let blocks = Blocks::new(*size, remote, local).unwrap();
                blocks
                    .remote_layout(strides[0], offsets[0])
                    .local_layout(strides[1], offsets[1])
                    .into()
            }
            Chosen::Spans(spans) => {
                let (remote, local, lengths): (Vec<_>, Vec<_>, Vec<_>) =
                    spans.iter().map(|&([r, l], len)| (r, l, len)).collect();
                Spans::new(remote, local, lengths).unwrap().into()
            }
        }
    }

    fn side(&self, side: Side, space: &Memory) -> Tensors {
        let slice = |pair: &[Range<usize>; 2]| space.slice(pair[side as usize].clone()).unwrap();
        self.tensors.iter().map(slice).map(Tensor::from).collect::<Vec<_>>().into()
    }

    fn op(&self, own: &Memory) -> Op {
        let (engine, space) = (EngineId([0; 16]), Space::own().id ^ self.remote_space as u64);
        let origin = Origin {
            engine,
            pid: 1,
            space,
            host: [0; 8],
            shm: true,
            rdma: false,
            addresses: vec![],
        };
        let ticket = Ticket { grant: 0, part: None, writable: true, key: [0; 32] };
        let layout = Layout::of(&self.side(Side::Remote, own)).unwrap();
        let handle = Handle::new(Arc::new(origin), ticket, Arc::new(layout));
        let local = self.side(Side::Local, own);
        let op = if self.is_write { Op::write(&handle, local) } else { Op::read(&handle, local) };
        op.select(self.selection())
    }
}

/// Every (source, destination), or a word that the refusal must contain.
fn model(sketches: &[Sketch]) -> Result<Vec<(Byte, Byte)>, &'static str> {
    let mut moves = Vec::new();
    for sketch in sketches {
        for [remote, local] in &sketch.tensors {
            if matches!(sketch.chosen, Chosen::Whole) && remote.len() != local.len() {
                return Err("differs");
            }
            for ([r, l], len) in sketch.pieces(remote.len()) {
                if r + len > remote.len() as u128 || l + len > local.len() as u128 {
                    return Err("out of range");
                }
                moves.extend((0..len).map(|byte| {
                    let there = (sketch.remote_space, remote.start + (r + byte) as usize);
                    let here = (0, local.start + (l + byte) as usize);
                    if sketch.is_write { (here, there) } else { (there, here) }
                }));
            }
        }
    }
    let written: HashSet<_> = moves.iter().map(|&(_, to)| to).collect();
    if written.len() < moves.len() || moves.iter().any(|(from, _)| written.contains(from)) {
        return Err("overlap");
    }
    Ok(moves)
}

/// Copies a segment chunk by chunk, with the remote side of each passed through its encoding.
fn carry(segment: &Segment, remote: &Arc<[Memory]>, chunk_sizes: &[usize]) {
    let (mut cursor, is_write) = (Cursor::default(), segment.is_write());
    let (mut here, mut there) = (SpanList::default(), SpanList::default());
    let mut moved_bytes = 0;
    for &most_bytes in chunk_sizes.iter().cycle() {
        let window =
            cursor.advance(segment, Bound { len_bytes: most_bytes, spans: MAX_CHUNK_SPANS });
        let sent = postcard::to_stdvec(&window.extent(segment, Side::Remote)).unwrap();
        let far: Extent = postcard::from_bytes(&sent).unwrap();
        let near = window.extent(segment, Side::Local);
        assert!(far.is_bounded() && near.is_bounded() && window.len_bytes <= most_bytes);
        far.expand(remote, is_write, &mut there).unwrap();
        near.expand(&segment.local.memories, !is_write, &mut here).unwrap();
        assert_eq!([here.left_bytes(), there.left_bytes()], [window.len_bytes; 2]);
        match is_write {
            true => there.copy_from(&mut here, Stores::Cached),
            false => here.copy_from(&mut there, Stores::Cached),
        }
        moved_bytes += window.len_bytes as u64;
        if cursor.is_at_end(segment) {
            break;
        }
    }
    assert_eq!(moved_bytes, segment.len_bytes);
}

/// Asserts that the plan is refused, or moves its bytes, as the model says. True if it moved.
fn check_against_model(sketches: &[Sketch], chunk_sizes: &[usize]) -> bool {
    let ends = sketches.iter().flat_map(|sketch| sketch.tensors.iter().flatten());
    let len_bytes = ends.map(|range| range.end).max().unwrap_or(0);
    let before = [0, 1].map(|space| {
        let mut bytes = vec![0; len_bytes];
        blake3::Hasher::new().update(&[space]).finalize_xof().fill(&mut bytes);
        bytes
    });
    let spaces = before.clone().map(Memory::from);

    let plan = Plan::new(sketches.iter().map(|sketch| sketch.op(&spaces[0])));
    let (plan, moves) = match (plan, model(sketches)) {
        (Ok(plan), Ok(moves)) => (plan, moves),
        (Err(error), Err(cause)) => {
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().contains(cause), "expected {cause:?} in: {error}");
            return false;
        }
        (plan, moves) => panic!("the plan says {:?} and the model {:?}", plan.err(), moves.err()),
    };
    assert_eq!(plan.len_bytes, moves.len() as u64);
    for (segment, sketch) in plan.segments.iter().zip(sketches) {
        let remote = sketch.side(Side::Remote, &spaces[sketch.remote_space]);
        carry(segment, &remote.memories, chunk_sizes);
    }
    let mut expected = before.clone();
    moves.iter().for_each(|(from, to)| expected[to.0][to.1] = before[from.0][from.1]);
    assert!(spaces.map(|space| space.to_vec()) == expected, "the bytes are not the model's");
    true
}

/// A right operation: tensors that are apart, and shuffled pieces that may touch.
fn careful() -> impl Strategy<Value = Sketch> {
    let many = MAX_CHUNK_SPANS - 2..MAX_CHUNK_SPANS + 3;
    // Tensors, pieces of each, and the bound on a piece's length.
    let counts = prop_oneof![
        8 => (0..6usize, 0..12usize, Just(300u64)),
        1 => (many.clone(), 0..3usize, Just(3)),
        1 => (1..3usize, many, Just(3)),
        1 => (1..3usize, 0..3 * MAX_CHUNK_SPANS, Just(3)),
    ];
    let parts = counts.prop_flat_map(|(tensors, pieces, bound)| {
        let order = || Just((0..pieces as u64).collect::<Vec<_>>()).prop_shuffle();
        let lens = (vec(0..bound, tensors), vec(0..bound, pieces), 1..bound);
        (lens, [order(), order()], [0..3u64, 0..3u64], 0..3, any::<bool>(), 0..2usize)
    });
    parts.prop_map(|((spare, lens, size), orders, gaps, kind, is_write, remote_space)| {
        let indices: Vec<_> = orders[0].iter().zip(&orders[1]).map(|(&r, &l)| [r, l]).collect();
        let size = if kind == 2 { lens.iter().copied().max().unwrap_or(0) } else { size };
        let strides = gaps.map(|gap| size + gap);
        let starts = indices.iter().map(|[r, l]| [r * strides[0], l * strides[1]]);
        let chosen = match kind {
            0 => Chosen::Whole,
            1 => Chosen::Blocks { size, strides, offsets: gaps, indices },
            _ => Chosen::Spans(starts.zip(lens.iter().copied()).collect()),
        };
        let mut end = 0;
        let mut place = |len: u64| {
            end += len as usize;
            end - len as usize..end
        };
        let pieces = if kind == 0 { 0 } else { lens.len() as u64 };
        let tensors =
            spare.iter().map(|spare| strides.map(|stride| place(pieces * stride + spare)));
        Sketch { is_write, remote_space, tensors: tensors.collect(), chosen }
    })
}

/// A small number, or rarely one that overflows something.
fn wild(bound: u64) -> impl Strategy<Value = u64> + Clone {
    prop_oneof![60 => 0..bound, 1 => select(vec![1 << 32, 1 << 63, u64::MAX - 1, u64::MAX])]
}

/// An operation that is often wrong, measured in `unit`s. Units decide between bitmap and sort.
fn careless(unit: u64) -> impl Strategy<Value = Sketch> {
    let units = move |bound| wild(bound).prop_map(move |count| count.saturating_mul(unit));
    let range = (0..150usize, prop_oneof![12 => Just(24), 1 => 0..24usize])
        .prop_map(move |(start, len)| start * unit as usize..(start + len) * unit as usize);
    let blocks =
        (1..4u64, [units(5), units(5)], [units(3), units(3)], vec([wild(7), wild(7)], 0..4));
    let chosen = prop_oneof![
        1 => Just(Chosen::Whole),
        2 => blocks.prop_map(move |(size, strides, offsets, indices)| {
            Chosen::Blocks { size: size * unit, strides, offsets, indices }
        }),
        2 => vec(([units(22), units(22)], units(6)), 0..5).prop_map(Chosen::Spans),
    ];
    (any::<bool>(), 0..2usize, vec([range.clone(), range], 0..3), chosen).prop_map(
        |(is_write, remote_space, tensors, chosen)| Sketch {
            is_write,
            remote_space,
            tensors,
            chosen,
        },
    )
}

fn chunk_sizes() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..8usize, 1..3000usize, Just(MAX_CHUNK_BYTES)], 1..4)
}

fn hostile() -> impl Strategy<Value = Extent<'static>> {
    let pattern = prop_oneof![
        Just(Pattern::Whole),
        (wild(9), wild(9), wild(9), vec(wild(4), 0..4)).prop_map(
            |(size, stride, offset, indices)| {
                Pattern::Blocks { size, stride, offset, indices: indices.into() }
            }
        ),
        (vec(wild(18), 0..4), vec(wild(18), 0..4)).prop_map(|(offsets, lengths)| {
            Pattern::Spans { offsets: offsets.into(), lengths: lengths.into() }
        }),
    ];
    (wild(3), wild(5), pattern, wild(6), wild(24)).prop_map(
        |(first, end, pattern, skip_bytes, len)| Extent {
            tensors: first as usize..end as usize,
            pattern,
            skip_bytes,
            len_bytes: len as usize,
        },
    )
}

proptest! {
    #[test]
    fn chunks_of_any_size_move_exactly_the_selection(sketch in careful(), sizes in chunk_sizes()) {
        prop_assert!(check_against_model(&[sketch], &sizes));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(10_000))]

    #[test]
    fn a_plan_is_refused_exactly_when_it_is_out_of_range_or_overlaps(
        sketches in select(vec![1, 8, 67]).prop_flat_map(|unit| vec(careless(unit), 1..4)),
        sizes in chunk_sizes(),
    ) {
        check_against_model(&sketches, &sizes);
    }

    #[test]
    fn a_hostile_extent_reaches_only_the_tensors_that_it_names(extent in hostile()) {
        let (space, ranges) = (Memory::from(vec![0; 96]), [24..40, 40..40, 48..64]);
        let memories = ranges.iter().map(|range| space.slice(range.clone()).unwrap()).collect();
        let mut list = SpanList::default();
        let _ = extent.is_bounded();
        let granted = extent.expand(&memories, true, &mut list).map_or(0, |()| extent.len_bytes);
        prop_assert_eq!(list.scatter(&[1; 1024], Stores::Cached), granted);
        prop_assert_eq!(Arc::strong_count(&memories), 1);
        for (at, byte) in space.to_vec().into_iter().enumerate() {
            let tensor = ranges.iter().position(|range| range.contains(&at));
            prop_assert!(byte == 0 || tensor.is_some_and(|index| extent.tensors.contains(&index)));
        }
    }
}

#[test]
fn an_extent_beyond_either_limit_is_not_bounded() {
    let is_bounded = |tensors, pieces, len_bytes| {
        let pattern = Pattern::Spans { offsets: vec![].into(), lengths: vec![1; pieces].into() };
        Extent { tensors: 0..tensors, pattern, skip_bytes: 0, len_bytes }.is_bounded()
    };
    assert!(is_bounded(2, MAX_CHUNK_SPANS / 2, MAX_CHUNK_BYTES));
    assert!(!is_bounded(2, MAX_CHUNK_SPANS / 2 + 1, 1));
    assert!(!is_bounded(0, MAX_CHUNK_SPANS + 1, 1));
    assert!(!is_bounded(usize::MAX / 2 + 1, 2, 1));
    assert!(!is_bounded(1, 1, MAX_CHUNK_BYTES + 1));
}

#[test]
fn a_selection_is_searched_for_overlap_again_only_if_that_could_differ() {
    let blocks = Blocks::new(8, [0, 1], [0, 1]).unwrap();
    let is_searched = |blocks: Blocks, side| {
        Selection::from(blocks).check_once(side, || Err(Error::invalid("searched"))).is_err()
    };
    assert!(is_searched(blocks.clone(), Side::Local));
    Selection::from(blocks.clone()).check_once(Side::Local, || Ok(())).unwrap();
    assert!(!is_searched(blocks.clone().local_layout(8, 100), Side::Local));
    assert!(is_searched(blocks.clone().local_layout(4, 0), Side::Local));
    assert!(is_searched(blocks, Side::Remote));
}
