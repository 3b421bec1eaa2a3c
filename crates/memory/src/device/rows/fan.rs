//! [`Fan`]: which rows belong together, checked once for every kernel that follows it.

use std::ops::Range;

use crate::{Error, Result};

/// The most links in a group, and the most addends of a row. `rows.cu` has the same number.
pub const MAX_FAN: usize = 256;

/// Groups of links, each of which is a row's index and a weight.
#[derive(Debug)]
pub struct Fan {
    starts: Vec<u32>,
    rows: Vec<u32>,
    weights: Vec<f32>,
    reach: usize,
}

pub(super) fn too_wide() -> Error {
    Error::invalid(format_args!("more than {MAX_FAN} rows belong to one"))
}

/// One more than the largest.
pub(super) fn end_of(indices: &[u32]) -> usize {
    let largest = indices.iter().fold(0, |largest, &index| index.max(largest));
    largest as usize + usize::from(!indices.is_empty())
}

impl Fan {
    /// Group `i` has the links from `starts[i]` to `starts[i + 1]`.
    pub fn new(starts: Vec<u32>, rows: Vec<u32>, weights: Vec<f32>) -> Result<Self> {
        let links = starts.last().map(|&end| end as usize);
        if !starts.is_sorted() || links != Some(rows.len()) || links != Some(weights.len()) {
            return Err(Error::invalid("the groups do not divide the links"));
        }
        if starts.windows(2).any(|pair| (pair[1] - pair[0]) as usize > MAX_FAN) {
            return Err(too_wide());
        }
        Ok(Self { reach: end_of(&rows), starts, rows, weights })
    }

    /// The rows of the links of these groups.
    ///
    /// # Panics
    /// If there are no such groups.
    pub fn rows(&self, groups: Range<usize>) -> &[u32] {
        &self.rows[self.starts[groups.start] as usize..self.starts[groups.end] as usize]
    }

    /// Every link's row and weight.
    pub fn links(&self) -> impl Iterator<Item = (u32, f32)> {
        self.rows.iter().copied().zip(self.weights.iter().copied())
    }

    /// How many rows a memory needs for every link to be inside it.
    pub(super) fn reach(&self) -> usize {
        self.reach
    }
}

/// Some groups of a fan.
#[derive(Clone, Debug)]
pub struct Groups<'a> {
    /// Whose they are.
    pub fan: &'a Fan,
    /// Which they are.
    pub range: Range<usize>,
    /// If not, every weight is taken to be one.
    pub weighted: bool,
}

impl Groups<'_> {
    /// Their starts, and the rows and weights from the first start on.
    pub(super) fn tables(&self) -> Option<(&[u32], &[u32], &[f32])> {
        let starts = self.fan.starts.get(self.range.start..=self.range.end)?;
        let links = *starts.first()? as usize..*starts.last()? as usize;
        let weights = if self.weighted { &self.fan.weights[links.clone()] } else { &[] };
        Some((starts, &self.fan.rows[links], weights))
    }
}
