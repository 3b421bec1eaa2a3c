//! [`Route`]: where one dispatch sent each token, and where it put each row that came.
//!
//! A sender sorts its slots by rank and writes each rank a *letter*, so a rank's work grows with
//! what it receives and not with the size of the group. A letter is a list of words:
//!
//! ```text
//! | n | n tokens | n ends of their links | each link's local expert | each link's weight |
//! ```

use std::ops::Range;

use tensorweir_memory::device::{Fan, Groups};
use tensorweir_memory::{Error, Result};
use tensorweir_transfer::Path;

use crate::numbers::UNUSED;
use crate::post::garbled;
use crate::{Geometry, Needs};

/// Which rank holds which expert.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    experts_each: u32,
    /// Stands in for a division, exactly for any number of experts up to the limit.
    reciprocal: u64,
}

impl Placement {
    pub(crate) fn new(rank: usize, ranks: usize, experts: usize) -> Self {
        let experts_each = (experts / ranks) as u32;
        Self { rank, ranks, experts_each, reciprocal: (1u64 << 40).div_ceil(experts_each.into()) }
    }

    fn holder(self, id: u32) -> Option<usize> {
        (id != UNUSED).then(|| ((u64::from(id) * self.reciprocal) >> 40) as usize)
    }

    pub(crate) fn others(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.ranks).filter(move |&rank| rank != self.rank)
    }
}

/// The slots that go to one rank.
#[derive(Default)]
struct Bundle {
    tokens: Vec<u32>,
    /// Where each token's links start. Our own has one more, where the last token's end.
    starts: Vec<u32>,
    experts: Vec<u32>,
    weights: Vec<f32>,
}

/// A rank's slots, sorted by where they go.
pub(crate) struct Sorted {
    placement: Placement,
    ids: Vec<u32>,
    /// For its own experts it has a group for every token, so that sums come out in their order.
    own: Bundle,
    others: Vec<Bundle>,
    /// The tokens that go to any other rank.
    pub(crate) leaving: Vec<u32>,
}

impl Sorted {
    pub(crate) fn new(
        placement: Placement,
        top_k: usize,
        ids: Vec<u32>,
        weights: Vec<f32>,
    ) -> Self {
        let Placement { rank, ranks, experts_each, .. } = placement;
        let mut others: Vec<Bundle> = (0..ranks).map(|_| Bundle::default()).collect();
        let (mut leaving, tokens) =
            (Vec::new(), ids.chunks_exact(top_k).zip(weights.chunks_exact(top_k)));
        for (token, (ids, weights)) in tokens.enumerate().take_while(|_| ranks > 1) {
            for (&id, &weight) in ids.iter().zip(weights) {
                let Some(holder) = placement.holder(id).filter(|&it| it != rank) else { continue };
                let bundle = &mut others[holder];
                if bundle.tokens.last() != Some(&(token as u32)) {
                    bundle.tokens.push(token as u32);
                    bundle.starts.push(bundle.experts.len() as u32);
                    leaving
                        .extend(Some(token as u32).filter(|token| leaving.last() != Some(token)));
                }
                bundle.experts.push(id - holder as u32 * experts_each);
                bundle.weights.push(weight);
            }
        }

        // Every slot is written and only ours are kept, since a branch could not be predicted.
        let (first, mut kept) = (rank as u32 * experts_each, 0);
        let (mut experts, mut weights) = (vec![0; ids.len()], weights);
        let mut starts = Vec::with_capacity(ids.len() / top_k + 1);
        starts.push(0);
        for start in (0..ids.len()).step_by(top_k) {
            for slot in start..start + top_k {
                let local = ids[slot].wrapping_sub(first);
                (experts[kept], weights[kept]) = (local, weights[slot]);
                kept += usize::from(local < experts_each);
            }
            starts.push(kept as u32);
        }
        experts.truncate(kept);
        weights.truncate(kept);
        Self {
            placement,
            ids,
            own: Bundle { tokens: Vec::new(), starts, experts, weights },
            others,
            leaving,
        }
    }

    /// The tokens that go to another rank.
    pub(crate) fn tokens(&self, rank: usize) -> &[u32] {
        &self.others[rank].tokens
    }

    pub(crate) fn letter(&self, rank: usize) -> Vec<u32> {
        let Bundle { tokens, starts, experts, weights } = &self.others[rank];
        let (count, last) = ([tokens.len() as u32], [experts.len() as u32]);
        let Some(ends) = starts.get(1..) else { return count.to_vec() };
        [&count[..], tokens, ends, &last, experts, bytemuck::cast_slice(weights)].concat()
    }

    /// Adds the other ranks' letters, and gives every link its row: by expert, rank, token and slot.
    pub(crate) fn merge(self, letters: &[Vec<u32>], names: &[String]) -> Result<Plan> {
        let Self { placement, ids, own, others, leaving } = self;
        let Bundle { mut starts, experts: mut rows, mut weights, .. } = own;
        let mut sources = vec![Source::default(); placement.ranks];
        sources[placement.rank].groups = 0..starts.len() - 1;
        let most_links = letters.iter().map(Vec::len).sum::<usize>() / 2;
        if most_links + rows.len() > i32::MAX as usize {
            return Err(Error::invalid(
                "this rank would receive more rows than an int32 can count",
            ));
        }
        starts.reserve(most_links / 2);
        rows.reserve(most_links);
        weights.reserve(most_links);
        for rank in placement.others() {
            let opened = open(&letters[rank], placement.experts_each);
            let [tokens, ends, experts, bits] = opened.ok_or_else(|| garbled(&names[rank]))?;
            let first = starts.len() - 1;
            sources[rank] = Source { groups: first..first + ends.len(), tokens: tokens.to_vec() };
            starts.extend(ends.iter().map(|end| rows.len() as u32 + end));
            rows.extend(experts);
            weights.extend(bytemuck::cast_slice::<_, f32>(bits));
        }
        let mut counts = vec![0u32; placement.experts_each as usize];
        rows.iter().for_each(|&expert| counts[expert as usize] += 1);
        let firsts = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
        let mut next_rows: Vec<u32> = firsts.collect();
        for Source { groups, .. } in &sources {
            for link in &mut rows[starts[groups.start] as usize..starts[groups.end] as usize] {
                let next = &mut next_rows[*link as usize];
                *link = std::mem::replace(next, *next + 1);
            }
        }
        let sent = others.into_iter().map(|bundle| bundle.tokens).collect();
        Ok(Plan {
            placement,
            ids,
            sent,
            leaving,
            sources,
            counts,
            fan: Fan::new(starts, rows, weights)?,
        })
    }
}

/// A letter's four lists, if it is one.
fn open(letter: &[u32], experts_each: u32) -> Option<[&[u32]; 4]> {
    let (&count, rest) = letter.split_first()?;
    let (tokens, rest) = rest.split_at_checked(count as usize)?;
    let (ends, rest) = rest.split_at_checked(count as usize)?;
    let (experts, weights) = rest.split_at_checked(ends.last().map_or(0, |&end| end as usize))?;
    let is_sound = experts.len() == weights.len()
        && ends.is_sorted()
        && experts.iter().fold(0, |most, &expert| expert.max(most)) < experts_each;
    is_sound.then_some([tokens, ends, experts, weights])
}

/// What came from one rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Source {
    /// Its tokens, as groups of the fan.
    pub(crate) groups: Range<usize>,
    /// The same, as that rank numbers them. Empty for this rank.
    pub(crate) tokens: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) placement: Placement,
    ids: Vec<u32>,
    /// The tokens that went to each other rank.
    pub(crate) sent: Vec<Vec<u32>>,
    /// Those that went to any.
    pub(crate) leaving: Vec<u32>,
    pub(crate) sources: Vec<Source>,
    counts: Vec<u32>,
    /// A group for each token of this rank, and then for each that came from another.
    fan: Fan,
}

impl Plan {
    pub(crate) fn tokens(&self) -> usize {
        self.sources[self.placement.rank].groups.end
    }

    pub(crate) fn rows(&self) -> usize {
        self.counts.iter().sum::<u32>() as usize
    }

    /// Our tokens and those that came.
    pub(crate) fn all_tokens(&self) -> usize {
        self.sources.iter().map(|source| source.groups.len()).sum()
    }

    pub(crate) fn groups(&self, range: Range<usize>, weighted: bool) -> Groups<'_> {
        Groups { fan: &self.fan, range, weighted }
    }

    /// Of one value for each row, those of the rows that a rank sent, in the order of its slots.
    pub(crate) fn pick(&self, values: &[f32], rank: usize) -> Vec<u32> {
        let rows = self.fan.rows(self.sources[rank].groups.clone());
        rows.iter().map(|&row| values[row as usize].to_bits()).collect()
    }

    /// Puts what each rank has picked for us in its slots. All others are zero.
    pub(crate) fn unpick(&self, picked: &[Vec<u32>]) -> Vec<u32> {
        let mut lists: Vec<_> = picked.iter().map(|list| list.iter().copied()).collect();
        let value = |&id| self.placement.holder(id).and_then(|rank| lists[rank].next());
        self.ids.iter().map(value).map(Option::unwrap_or_default).collect()
    }
}

/// All that the later calls for one dispatch need. Any number may be alive, and used in any order.
#[derive(Debug)]
pub struct Route {
    pub(crate) plan: Plan,
    pub(crate) geometry: Geometry,
    pub(crate) scope: u64,
    pub(crate) round: u64,
    pub(crate) needs: Needs,
    pub(crate) paths: Vec<Option<Path>>,
}

impl Route {
    /// How many tokens this rank dispatched.
    pub fn tokens(&self) -> usize {
        self.plan.tokens()
    }

    /// How many rows its experts got.
    pub fn rows(&self) -> usize {
        self.plan.rows()
    }

    /// How many each of them got.
    pub fn counts(&self) -> &[u32] {
        &self.plan.counts
    }

    /// Each row's routing weight.
    pub fn weights(&self) -> Vec<f32> {
        let mut weights = vec![0.0; self.rows()];
        self.plan.fan.links().for_each(|(row, weight)| weights[row as usize] = weight);
        weights
    }

    /// The gradients that any rank wants of this dispatch.
    pub fn needs(&self) -> Needs {
        self.needs
    }

    /// How each rank's tokens came; `None` for this rank, and for one that sent none.
    pub fn paths(&self) -> &[Option<Path>] {
        &self.paths
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_EXPERTS;

    #[test]
    fn the_reciprocal_divides_exactly_up_to_the_limit() {
        for ranks in [1, 3, 7, 1000, 349_525, MAX_EXPERTS] {
            let each = MAX_EXPERTS / ranks;
            let placement = Placement::new(0, ranks, each * ranks);
            assert!((0..each * ranks).all(|id| placement.holder(id as u32) == Some(id / each)));
        }
    }

    #[test]
    fn a_letter_that_does_not_add_up_is_refused() {
        assert!(open(&[1, 9, 2, 0, 3, 0, 0], 4).is_some());
        let wrong: [&[u32]; 5] =
            [&[], &[5, 0], &[1, 9, 2, 0, 3, 0], &[1, 9, 2, 0, 4, 0, 0], &[2, 0, 1, 9, 1, 0, 0]];
        assert!(wrong.iter().all(|letter| open(letter, 4).is_none()));
    }
}
