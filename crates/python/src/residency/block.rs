//! Blocks, and the tensors that they appear as.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorweir::residency;

use crate::arguments::wrong_type;

/// How torch is told of a tensor.
pub(super) struct Strided {
    /// DLPack's code for the type.
    pub(super) code: u8,
    pub(super) bits: u8,
    /// Whether DLPack calls it by another type, so that the tensor must be viewed as its own.
    pub(super) is_disguised: bool,
    pub(super) shape: Vec<i64>,
    pub(super) strides: Vec<i64>,
    pub(super) offset_bytes: usize,
}

/// What the bytes of a block mean. Many blocks share one.
#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Form {
    #[pyo3(get)]
    pub(super) shape: Py<PyTuple>,
    #[pyo3(get)]
    pub(super) dtype: Py<PyAny>,
    /// The tensor lies within this many bytes from the start of its block.
    pub(super) end_bytes: usize,
    /// `None` for a numpy array.
    pub(super) strided: Option<Strided>,
}

#[pymethods]
impl Form {
    /// `torch` is the strides, the offset in elements, DLPack's code, and whether that is a disguise.
    #[new]
    #[pyo3(signature = (shape, dtype, torch=None))]
    fn new(
        shape: Bound<'_, PyTuple>,
        dtype: Bound<'_, PyAny>,
        torch: Option<(Vec<usize>, usize, u8, bool)>,
    ) -> PyResult<Self> {
        let too_large = || PyValueError::new_err(format!("shape {shape} is too large"));
        let lengths: Vec<usize> = shape.extract().map_err(|_| too_large())?;
        let size_bytes: usize = dtype.getattr("itemsize")?.extract()?;
        let elements = match &torch {
            _ if lengths.contains(&0) => Some(0),
            None => lengths.iter().try_fold(1usize, |count, &len| count.checked_mul(len)),
            Some((strides, offset, ..)) if strides.len() == lengths.len() => {
                let reach = |end: usize, (len, stride): (&usize, &usize)| {
                    end.checked_add((len - 1).checked_mul(*stride)?)
                };
                lengths.iter().zip(strides).try_fold(offset.saturating_add(1), reach)
            }
            Some(_) => None,
        };
        let end_bytes = elements.and_then(|it| it.checked_mul(size_bytes)).ok_or_else(too_large)?;
        let signed = |values: &[usize]| values.iter().map(|&it| it as i64).collect();
        let strided = torch.map(|(strides, offset, code, is_disguised)| Strided {
            code,
            bits: (8 * size_bytes) as u8,
            is_disguised,
            shape: signed(&lengths),
            strides: signed(&strides),
            offset_bytes: if end_bytes == 0 { 0 } else { offset * size_bytes },
        });
        Ok(Self { shape: shape.unbind(), dtype: dtype.unbind(), end_bytes, strided })
    }
}

/// A tensor that a cache keeps, wherever it is. It is freed with its last reference.
#[pyclass(frozen, weakref, module = "tensorweir")]
pub(super) struct Block {
    pub(super) inner: residency::Block,
    pub(super) form: Py<Form>,
}

impl Block {
    pub(super) fn new(inner: residency::Block, form: Py<Form>) -> PyResult<Self> {
        if form.get().end_bytes > inner.len_bytes() {
            return Err(PyValueError::new_err("the tensor reaches outside its block"));
        }
        Ok(Self { inner, form })
    }
}

#[pymethods]
impl Block {
    #[getter]
    fn shape(&self) -> &Py<PyTuple> {
        &self.form.get().shape
    }

    #[getter]
    fn dtype(&self) -> &Py<PyAny> {
        &self.form.get().dtype
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.len_bytes()
    }

    /// The same bytes as another tensor.
    fn _view(&self, form: Py<Form>) -> PyResult<Self> {
        Self::new(self.inner.clone(), form)
    }

    fn __repr__(&self) -> String {
        format!("Block(shape={}, dtype={})", self.shape(), self.dtype())
    }
}

/// A block, or any iterable of them.
pub(super) fn blocks(what: &str, value: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Py<Block>>> {
    let Some(value) = value else { return Ok(Vec::new()) };
    if let Ok(block) = value.cast::<Block>() {
        return Ok(vec![block.clone().unbind()]);
    }
    let wrong = |found| wrong_type(what, "a list of blocks from cache.put or cache.zeros", found);
    let items = value.try_iter().map_err(|_| wrong(value))?;
    let cast = |item: Bound<'_, PyAny>| match item.cast::<Block>() {
        Ok(block) => Ok(block.clone().unbind()),
        Err(_) => Err(wrong_type(
            &format!("each item of {what}"),
            "a Block from cache.put or cache.zeros",
            &item,
        )),
    };
    items.map(|item| cast(item?)).collect()
}

pub(super) fn inners(blocks: &[Py<Block>]) -> Vec<residency::Block> {
    blocks.iter().map(|block| block.get().inner.clone()).collect()
}
