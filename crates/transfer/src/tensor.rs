//! Tensors as the engine sees them: contiguous memory with a dtype and a shape.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Device, Error, Event, Memory, Result};

use crate::limits::{self, MAX_DIMENSIONS};
use crate::region::Registration;

/// The type of a tensor's elements. The engine only compares these, so any type can be named.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DType {
    name: Cow<'static, str>,
    size_bytes: usize,
}

macro_rules! dtypes {
    ($($constant:ident $name:literal $size:literal,)*) => {$(
        #[doc = concat!("`", $name, "`.")]
        pub const $constant: Self = Self { name: Cow::Borrowed($name), size_bytes: $size };
    )*};
}

impl DType {
    dtypes! {
        BOOL "bool" 1, U8 "uint8" 1, U16 "uint16" 2, U32 "uint32" 4, U64 "uint64" 8,
        I8 "int8" 1, I16 "int16" 2, I32 "int32" 4, I64 "int64" 8,
        F16 "float16" 2, BF16 "bfloat16" 2, F32 "float32" 4, F64 "float64" 8,
        F8_E4M3 "float8_e4m3fn" 1, F8_E5M2 "float8_e5m2" 1,
    }

    /// Any other type, named as numpy or torch names it.
    pub fn new(name: impl Into<Cow<'static, str>>, size_bytes: usize) -> Self {
        Self { name: name.into(), size_bytes }
    }

    /// Its name, such as `bfloat16`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of one element.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The name may have come from a peer.
        self.name.escape_debug().fmt(f)
    }
}

/// A tensor's dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Form {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

impl Form {
    pub(crate) fn len_bytes(&self) -> Result<usize> {
        limits::check(self.shape.len(), MAX_DIMENSIONS, "dimensions")?;
        if self.shape.contains(&0) {
            return Ok(0);
        }
        let bytes = self.shape.iter().try_fold(self.dtype.size_bytes, |n, &d| n.checked_mul(d));
        bytes
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| Error::invalid(format_args!("a {self} tensor is too large to address")))
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Contiguous memory with a dtype and a shape. Clones share the memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    memory: Memory,
    form: Form,
}

impl Tensor {
    /// Describes existing memory, whose length must match.
    pub fn new(memory: Memory, shape: impl Into<Vec<usize>>, dtype: DType) -> Result<Self> {
        let form = Form { dtype, shape: shape.into() };
        let (needed, given) = (form.len_bytes()?, memory.len_bytes());
        if needed != given {
            return Err(Error::invalid(format_args!(
                "a {form} tensor has {needed} bytes, but its memory has {given}"
            )));
        }
        Ok(Self { memory, form })
    }

    /// A tensor on pool memory with unspecified contents, which the ledger counts under `name`.
    pub fn empty(shape: impl Into<Vec<usize>>, dtype: DType, name: &str) -> Result<Self> {
        Self::empty_on(Device::Cpu, shape, dtype, name)
    }

    /// The same on any device. See [`Device::allocate`].
    pub fn empty_on(
        device: Device,
        shape: impl Into<Vec<usize>>,
        dtype: DType,
        name: &str,
    ) -> Result<Self> {
        let form = Form { dtype, shape: shape.into() };
        Ok(Self { memory: device.allocate(form.len_bytes()?, name)?, form })
    }

    /// A tensor on pool memory, filled with zeros.
    pub fn zeros(shape: impl Into<Vec<usize>>, dtype: DType, name: &str) -> Result<Self> {
        Self::empty(shape, dtype, name).inspect(|tensor| tensor.memory.fill(0))
    }

    /// Its bytes.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The type of its elements.
    pub fn dtype(&self) -> &DType {
        &self.form.dtype
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.form.shape
    }
}

/// Plain bytes.
impl From<Memory> for Tensor {
    fn from(memory: Memory) -> Self {
        Self { form: Form { dtype: DType::U8, shape: vec![memory.len_bytes()] }, memory }
    }
}

/// Plain bytes.
impl From<Vec<u8>> for Tensor {
    fn from(bytes: Vec<u8>) -> Self {
        Memory::from(bytes).into()
    }
}

/// One side of a transfer: made from a tensor, a list of tensors, or a [`Region`](crate::Region).
#[derive(Clone, Default)]
pub struct Tensors {
    pub(crate) memories: Arc<[Memory]>,
    pub(crate) forms: Arc<[Form]>,
    pub(crate) is_list: bool,
    pub(crate) source: Source,
    /// What must have passed before they are touched.
    pub(crate) after: Vec<Event>,
}

#[derive(Clone, Default)]
pub(crate) enum Source {
    #[default]
    Caller,
    /// Its `close` ends transfers that use the tensors.
    Region(Arc<Registration>),
    /// A region that could not give its tensors, for this reason.
    Refused(Error),
}

impl Tensors {
    /// Has a transfer, or the peers of a region, leave them alone until a device's work has run.
    /// No thread waits for that.
    #[must_use]
    pub fn after(mut self, event: Event) -> Self {
        self.after.extend((!matches!(event.poll(), Some(Ok(())))).then_some(event));
        self
    }

    /// Fails if they come from a region that is closed.
    #[doc(hidden)]
    pub fn check_open(&self) -> Result<()> {
        if let Source::Refused(error) = &self.source { Err(error.clone()) } else { Ok(()) }
    }
}

impl From<Tensor> for Tensors {
    fn from(Tensor { memory, form }: Tensor) -> Self {
        Self {
            memories: [memory].into(),
            forms: [form].into(),
            is_list: false,
            source: Source::Caller,
            after: Vec::new(),
        }
    }
}

impl From<&Tensor> for Tensors {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl From<Vec<Tensor>> for Tensors {
    fn from(tensors: Vec<Tensor>) -> Self {
        let (memories, forms): (Vec<_>, Vec<_>) =
            tensors.into_iter().map(|tensor| (tensor.memory, tensor.form)).unzip();
        Self {
            memories: memories.into(),
            forms: forms.into(),
            is_list: true,
            source: Source::Caller,
            after: Vec::new(),
        }
    }
}

impl From<&[Tensor]> for Tensors {
    fn from(tensors: &[Tensor]) -> Self {
        tensors.to_vec().into()
    }
}

impl From<&Vec<Tensor>> for Tensors {
    fn from(tensors: &Vec<Tensor>) -> Self {
        tensors.clone().into()
    }
}
