//! [`Geometry`]: what layers must have in common to share a buffer, and ranks to work together.

use std::fmt;

use serde::{Deserialize, Serialize};
use tensorweir_memory::device::{Element, MAX_FAN, RowType};
use tensorweir_memory::{Count, Error, Result};
use tensorweir_transfer::{DType, Tensor};

/// Experts in a layer.
pub const MAX_EXPERTS: usize = 1 << 20;
/// Experts for one token.
pub const MAX_TOP_K: usize = MAX_FAN;
/// Elements in a token.
pub const MAX_HIDDEN: usize = 1 << 24;
/// One rank's tokens in a call, times `top_k`.
pub const MAX_SLOTS: usize = 1 << 24;

/// The shape of a layer's exchange.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Geometry {
    /// The experts of all ranks together. Rank `r` holds the `r`-th equal share.
    pub experts: usize,
    /// The slots that each token has for experts.
    pub top_k: usize,
    /// The elements in a token.
    pub hidden: usize,
    /// `bfloat16`, `float16` or `float32`.
    pub dtype: DType,
    /// The most tokens that a rank may dispatch at once. Without it, the buffer grows as needed.
    pub capacity: Option<usize>,
}

impl Geometry {
    /// One whose capacity grows as needed.
    pub fn new(experts: usize, top_k: usize, hidden: usize, dtype: DType) -> Self {
        Self { experts, top_k, hidden, dtype, capacity: None }
    }

    /// The same with a fixed capacity.
    #[must_use]
    pub fn with_capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// Its rows, if it is one that this many ranks can have.
    pub(crate) fn check(&self, ranks: usize) -> Result<RowType> {
        let within = |field: &str, value: usize, most: usize| match (1..=most).contains(&value) {
            true => Ok(()),
            false => Err(Error::invalid(format_args!(
                "{field} must be from 1 to {}, not {value}",
                Count(most as u64)
            ))),
        };
        within("experts", self.experts, MAX_EXPERTS)?;
        within("top_k", self.top_k, MAX_TOP_K)?;
        within("hidden", self.hidden, MAX_HIDDEN)?;
        within("capacity", self.capacity.unwrap_or(1), MAX_SLOTS / self.top_k)?;
        if !self.experts.is_multiple_of(ranks) {
            let experts = self.experts;
            let message =
                format_args!("{experts} experts cannot be shared equally by {ranks} ranks");
            return Err(Error::invalid(message));
        }
        let has_its_size = |element: &Element| element.size_bytes() == self.dtype.size_bytes();
        match Element::named(self.dtype.name()).filter(has_its_size) {
            Some(element) => Ok(RowType { element, width: self.hidden }),
            None => Err(Error::invalid(format_args!(
                "dtype must be bfloat16, float16 or float32, not {}",
                self.dtype
            ))),
        }
    }

    /// How many tokens `x` has, if it can be dispatched.
    pub(crate) fn count_tokens(&self, x: &Tensor) -> Result<usize> {
        let &[tokens, _] = x.shape() else {
            let (shape, hidden) = (x.shape(), self.hidden);
            let message = format_args!("x has shape {shape:?}, not [tokens, hidden = {hidden}]");
            return Err(Error::invalid(message));
        };
        self.check_rows("x", x, tokens)?;
        let (most, which) = match self.capacity {
            Some(capacity) => (capacity, "the exchange's fixed capacity"),
            None => (MAX_SLOTS / self.top_k, "the limit for this top_k"),
        };
        if tokens > most {
            let message = format_args!("x has {tokens} tokens, and {which} is {most}");
            return Err(Error::invalid(message));
        }
        Ok(tokens)
    }

    pub(crate) fn check_rows(&self, name: &str, tensor: &Tensor, rows: usize) -> Result<()> {
        check_shape(name, tensor, rows, ("hidden", self.hidden))?;
        if *tensor.dtype() != self.dtype {
            let (its, own) = (tensor.dtype(), &self.dtype);
            let message = format_args!("{name} has dtype {its}, and the exchange has dtype {own}");
            return Err(Error::invalid(message));
        }
        Ok(())
    }

    /// Each field's name and value.
    pub(crate) fn fields(&self) -> [(&'static str, String); 5] {
        [
            ("experts", self.experts.to_string()),
            ("top_k", self.top_k.to_string()),
            ("hidden", self.hidden.to_string()),
            ("dtype", self.dtype.to_string()),
            ("capacity", self.capacity.map_or("None".into(), |tokens| tokens.to_string())),
        ]
    }
}

pub(crate) fn check_shape(
    name: &str,
    tensor: &Tensor,
    rows: usize,
    (field, width): (&str, usize),
) -> Result<()> {
    let shape = tensor.shape();
    (shape == [rows, width]).then_some(()).ok_or_else(|| {
        Error::invalid(format_args!("{name} has shape {shape:?}, not [{rows}, {field} = {width}]"))
    })
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fields().map(|(name, value)| format!("{name}={value}")).join(", "))
    }
}
