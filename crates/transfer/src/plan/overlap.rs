//! Refusing plans whose result would depend on the order of their copies.
//!
//! No byte may be written twice, or be both read and written. The common case is one selection over
//! tensors that are apart, and costs one pass over a bitmap. Spans are listed and sorted only
//! where two tensors of a plan share memory.

use tensorweir_memory::{Error, Result};

use super::window::with_ranges;
use super::{Pattern, Segment, Selection, Side};
use crate::access::is_closed_here;
use crate::identity::Space;
use crate::tensor::Source;

pub(super) fn check(segments: &[Segment]) -> Result<()> {
    for segment in segments.iter().filter(|it| it.len_bytes > 0 && it.selection.pieces() > 1) {
        let (selection, side) = (&segment.selection, segment.destination());
        selection.check_once(side, || check_selection(selection, side))?;
    }
    match segments {
        [only] if only.handle.origin().space != Space::own().id && is_known_apart(only) => Ok(()),
        _ => check_tensors(segments),
    }
}

/// Whether the destination's tensors are apart, as far as that needs no sorting.
fn is_known_apart(segment: &Segment) -> bool {
    match (segment.destination(), &segment.local.source) {
        _ if segment.local.memories.len() == 1 => true,
        (Side::Remote, _) => segment.handle.layout().is_apart(),
        (Side::Local, Source::Region(region)) => region.layout.is_apart(),
        (Side::Local, _) => false,
    }
}

/// Checks the pieces on one side against each other.
fn check_selection(selection: &Selection, side: Side) -> Result<()> {
    let indices = match selection {
        Selection::Blocks(blocks) => blocks.indices_if_apart(side),
        _ => None,
    };
    let pattern = selection.pattern(side, 0..selection.pieces());
    let clash = match indices {
        Some((indices, bound)) => first_clash(indices.iter().map(|&index| (index, 1)), bound, 0)
            .map(|index| format!("block index {index} is given more than once")),
        None => with_ranges!(&pattern, 0, |ranges| {
            let measure = |(reach, bits): (u64, u64), (start, len)| {
                (reach.max(start + len), bits | start | len)
            };
            let (reach, bits) = ranges.clone().fold((0, 0), measure);
            first_clash(ranges, reach, bits.trailing_zeros())
        })
        .map(|offset| format!("byte {offset} would be written more than once")),
    };
    clash.map_or(Ok(()), |clash| {
        Err(Error::invalid(format_args!("destinations overlap: {side} {clash}")))
    })
}

/// A point that two of the (start, length) ranges share. All end by `reach`, and are made of whole
/// units of `1 << unit`.
#[inline(always)]
fn first_clash(
    ranges: impl ExactSizeIterator<Item = (u64, u64)>,
    reach: u64,
    unit: u32,
) -> Option<u64> {
    // One bit for each unit, unless that is more work than sorting.
    let words = (reach >> unit).div_ceil(64);
    if words > 4 * ranges.len() as u64 {
        let mut sorted: Vec<_> = ranges.filter(|&(_, len)| len > 0).collect();
        sorted.sort_unstable_by_key(|&(start, _)| start);
        return sorted.windows(2).find(|two| two[0].0 + two[0].1 > two[1].0).map(|two| two[1].0);
    }
    let mut taken = vec![0u64; words as usize];
    for (start, len) in ranges {
        let (mut bit, mut left) = (start >> unit, len >> unit);
        while left > 0 {
            let run = left.min(64 - bit % 64);
            let (word, mask) =
                (&mut taken[(bit / 64) as usize], u64::MAX >> (64 - run) << (bit % 64));
            if *word & mask != 0 {
                return Some((bit / 64 * 64 + u64::from((*word & mask).trailing_zeros())) << unit);
            }
            *word |= mask;
            (bit, left) = (bit + run, left - run);
        }
    }
    None
}

/// One tensor on one side of one segment.
struct Use {
    space: u64,
    start: u64,
    end: u64,
    segment: usize,
    tensor: usize,
    side: Side,
    written: bool,
}

fn check_tensors(segments: &[Segment]) -> Result<()> {
    let own = Space::own();
    let space = |segment: &Segment, side| match side {
        Side::Local => own.id,
        Side::Remote => segment.handle.origin().space,
    };
    let mut written_spaces: Vec<_> = segments.iter().map(|s| space(s, s.destination())).collect();
    written_spaces.sort_unstable();

    let mut uses = Vec::new();
    for (index, segment) in segments.iter().enumerate().filter(|(_, s)| s.len_bytes > 0) {
        for side in [Side::Remote, Side::Local] {
            let (space, written) = (space(segment, side), side == segment.destination());
            if written_spaces.binary_search(&space).is_err() {
                continue;
            }
            uses.extend(segment.local.memories.iter().enumerate().map(|(tensor, memory)| {
                let layout = segment.handle.layout();
                let (start, len) = match side {
                    Side::Local => (own.position(memory), memory.len_bytes()),
                    Side::Remote => (layout.positions[tensor], layout.lens[tensor]),
                };
                let end = start.saturating_add(len as u64);
                Use { space, start, end, segment: index, tensor, side, written }
            }));
        }
    }
    uses.sort_unstable_by_key(|tensor| (tensor.space, tensor.start));

    let mut rest = &uses[..];
    while let Some(first) = rest.first() {
        let mut end = first.end;
        let joins = |next: &&Use| {
            let joins = next.space == first.space && next.start < end;
            end = if joins { end.max(next.end) } else { end };
            joins
        };
        let cluster;
        (cluster, rest) = rest.split_at(1 + rest[1..].iter().take_while(joins).count());
        if cluster.len() > 1 && cluster.iter().any(|tensor| tensor.written) {
            check_cluster(segments, cluster)?;
        }
    }
    Ok(())
}

/// Checks, span by span, tensors that share memory.
fn check_cluster(segments: &[Segment], cluster: &[Use]) -> Result<()> {
    let mut spans = Vec::new();
    // A closed handle fails by itself, and with a truer cause.
    let is_stale =
        |of: &&Use| of.side == Side::Remote && is_closed_here(&segments[of.segment].handle);
    for tensor in cluster.iter().filter(|tensor| !is_stale(tensor)) {
        let selection = &segments[tensor.segment].selection;
        let pattern = selection.pattern(tensor.side, 0..selection.pieces());
        let place = |(offset, len): (u64, u64)| {
            let start = tensor.start.saturating_add(offset);
            (len > 0).then_some((start, start.saturating_add(len), tensor))
        };
        with_ranges!(&pattern, tensor.end - tensor.start, |ranges| {
            spans.extend(ranges.filter_map(place));
        });
    }
    spans.sort_unstable_by_key(|&(start, ..)| start);

    // Of the spans so far, the one that ends last among those read, and among those written.
    let mut last: [Option<(u64, &Use)>; 2] = [None; 2];
    for (start, end, tensor) in spans {
        let rivals = if tensor.written { &last[..] } else { &last[1..] };
        if let Some((_, rival)) = rivals.iter().flatten().find(|(end, _)| start < *end) {
            let what = if rival.written && tensor.written {
                "destinations overlap"
            } else {
                "a source overlaps a destination"
            };
            let name = |of: &Use| match segments.len() {
                1 => format!("{} tensor {}", of.side, of.tensor),
                _ => format!("{} tensor {} of operation {}", of.side, of.tensor, of.segment),
            };
            let (one, other) = (name(rival), name(tensor));
            return Err(Error::invalid(format_args!("{what}: {one} and {other} share bytes")));
        }
        let last = &mut last[usize::from(tensor.written)];
        if last.is_none_or(|(furthest, _)| furthest < end) {
            *last = Some((end, tensor));
        }
    }
    Ok(())
}
