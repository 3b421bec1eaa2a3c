//! [`Weight`]s, and their [`Layout`]: all that is known of them but where their memory is.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Count, Error, Result};
use tensorweir_transfer::{DType, Tensor};

use crate::Placement;
use crate::placement::Part;

/// An error lists this many problems, and counts the rest.
const MAX_LISTED: usize = 1000;

/// A named tensor, or a part of one. Several parts may have the same name.
#[derive(Clone, Debug)]
pub struct Weight {
    /// What both sides call it.
    pub name: String,
    /// What this process holds of it.
    pub tensor: Tensor,
    /// Where that lies in the whole.
    pub placement: Placement,
}

impl Weight {
    /// A whole tensor.
    pub fn new(name: impl Into<String>, tensor: &Tensor) -> Self {
        Self { name: name.into(), tensor: tensor.clone(), placement: Placement::Whole }
    }

    /// Makes it a part.
    #[must_use]
    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) name: String,
    /// Among the layout's. Tied entries have the same.
    pub(crate) tensor: usize,
    pub(crate) part: Part,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Layout {
    pub(crate) entries: Vec<Entry>,
    /// Of each distinct tensor.
    pub(crate) forms: Vec<(DType, Vec<usize>)>,
}

impl Layout {
    /// The layout of these weights, and their distinct tensors.
    pub(crate) fn of(weights: &[Weight]) -> Result<(Self, Vec<Tensor>)> {
        let (mut layout, mut tensors) = (Self::default(), Vec::new());
        let (mut known, mut problems) = (HashMap::new(), Vec::new());
        for Weight { name, tensor, placement } in weights {
            let memory = tensor.memory();
            let key = (memory.device(), memory.as_ptr(), tensor.dtype(), tensor.shape());
            // Empty tensors are at any address, and tied to nothing.
            let tied = known.get(&key).copied().filter(|_| memory.len_bytes() > 0);
            let index = tied.unwrap_or_else(|| {
                known.insert(key, tensors.len());
                layout.forms.push((tensor.dtype().clone(), tensor.shape().to_vec()));
                tensors.push(tensor.clone());
                tensors.len() - 1
            });
            match placement.part(tensor.shape()) {
                Ok(part) => layout.entries.push(Entry { name: name.clone(), tensor: index, part }),
                Err(cause) => problems.push(format!("{name:?}: {cause}")),
            }
        }
        refuse("some weights are wrongly placed", &problems).map(|()| (layout, tensors))
    }

    /// Refuses tensors that cannot all be written, or whose result would depend on the order.
    pub(crate) fn check_writable(&self, tensors: &[Tensor]) -> Result<()> {
        let name =
            |index| self.entries.iter().find(|it| it.tensor == index).map_or("", |it| &it.name);
        let mut memories: Vec<_> = tensors.iter().map(Tensor::memory).zip(0..).collect();
        memories.retain(|(memory, _)| memory.len_bytes() > 0);
        // Host and devices share one space of addresses.
        memories.sort_by_key(|(memory, _)| memory.as_ptr());
        let (mut problems, mut furthest) = (Vec::new(), (0, 0));
        for (memory, index) in memories {
            let start = memory.as_ptr() as usize;
            if !memory.is_writable() {
                problems.push(format!("{:?}: it is read-only", name(index)));
            } else if start < furthest.0 {
                let (one, other) = (name(index), name(furthest.1));
                problems.push(format!("{one:?}: it overlaps {other:?}; leave one of them out"));
            }
            furthest = furthest.max((start + memory.len_bytes(), index));
        }
        refuse("the target cannot be written", &problems)
    }
}

/// Fails with all the problems together, if there are any.
pub(crate) fn refuse(summary: &str, problems: &[String]) -> Result<()> {
    if problems.is_empty() {
        return Ok(());
    }
    let (listed, rest) = problems.split_at(problems.len().min(MAX_LISTED));
    let mut message = format!("{summary}:\n  {}", listed.join("\n  "));
    if !rest.is_empty() {
        message += &format!("\n  and {} more", Count(rest.len() as u64));
    }
    Err(Error::invalid(message))
}
