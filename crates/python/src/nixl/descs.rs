//! Descriptor lists, from arrays and from lists of tuples.

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyList, PyTuple, PyType};
use pyo3::{ffi, intern};
use tensorweir::limits;
use tensorweir_nixl::{self as nixl, Desc, Form, Kind, MAX_DESCS, Status, raw};

use super::{Any, brief, octets};
use crate::arguments::wrong_type;
use crate::errors::OrRaise;

const FORMS: [Form; 3] = [Form::Transfer, Form::Registration, Form::Remote];

pub(super) fn kind(number: usize) -> PyResult<Kind> {
    let wrong = || PyValueError::new_err(format!("there is no memory type {number}"));
    Kind::ALL.get(number).copied().ok_or_else(wrong)
}

/// An array with `N` columns of 64-bit integers, read where it lies.
pub(super) struct Rows<const N: usize>(PyUntypedBuffer);

impl<const N: usize> Rows<N> {
    pub(super) fn new(array: Any) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(array)
            .map_err(|_| wrong_type("descriptors", "a list of tuples or an array", array))?;
        let is_sound = matches!(buffer.format().to_bytes(), b"l" | b"q" | b"L" | b"Q")
            && matches!(buffer.shape(), [_, columns] if *columns == N)
            && buffer.item_size() == size_of::<u64>()
            && buffer.buf_ptr().cast::<u64>().is_aligned()
            && buffer.is_c_contiguous();
        if !is_sound {
            return Err(PyValueError::new_err(format!(
                "an array of descriptors must be N x {N}, C-contiguous, and of int64 or uint64"
            )));
        }
        check_count(array.py(), buffer.shape()[0])?;
        Ok(Self(buffer))
    }

    #[allow(unsafe_code)]
    pub(super) fn get(&self) -> &[[u64; N]] {
        match self.0.shape()[0] {
            0 => &[],
            // SAFETY: the export keeps this many aligned, contiguous rows in place. Whatever values
            // they have or come to have, each range is checked again by the engine.
            count => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), count) },
        }
    }
}

fn check_count(py: Python<'_>, count: usize) -> PyResult<()> {
    limits::check(count, MAX_DESCS, "descriptors").or_raise(py)
}

/// A descriptor from a tuple, and what stands beside it.
#[inline]
fn parse<'py>(form: Form, item: &Bound<'py, PyAny>) -> PyResult<(Desc, Option<Bound<'py, PyAny>>)> {
    let (fields, is_tagged) = (item.cast::<PyTuple>().ok(), form != Form::Transfer);
    let number = |fields: &Bound<'_, PyTuple>, at| {
        u64::try_from(fields.get_borrowed_item(at).ok()?.extract::<i64>().ok()?).ok()
    };
    let parsed = fields.filter(|it| it.len() == 3 + usize::from(is_tagged)).and_then(|fields| {
        let desc = [number(fields, 0)?, number(fields, 1)?, number(fields, 2)?];
        Some((desc, is_tagged.then(|| fields.get_item(3).ok()).flatten()))
    });
    parsed.ok_or_else(|| {
        let last = if is_tagged { ", and then a string" } else { "" };
        PyTypeError::new_err(format!(
            "a descriptor must be a tuple of an address, a length and a device, which are integers \
             that are not negative{last}, not {:.200}",
            format!("{item:?}")
        ))
    })
}

/// The descriptors that a list starts with, as far as they are plain tuples of three plain integers.
/// Lists have millions, so this counts no references and reads a repeated integer once.
#[allow(unsafe_code)]
fn plain_rows(items: &Bound<'_, PyList>) -> Vec<Desc> {
    let mut rows = raw::roomy(items.len());
    let mut latest = [(std::ptr::null_mut(), 0); 3];
    // SAFETY: we hold the GIL, and no Python code runs on these exact types, so the list keeps its
    // length and every object in it stays alive. Each type and length is checked before use.
    let row = |index| unsafe {
        let item = ffi::PyList_GetItem(items.as_ptr(), index as isize);
        if ffi::PyTuple_CheckExact(item) == 0 || ffi::Py_SIZE(item) != 3 {
            return None;
        }
        for (at, (object, value)) in (0..).zip(&mut latest) {
            let field = ffi::PyTuple_GetItem(item, at);
            if field != *object {
                if ffi::PyLong_CheckExact(field) == 0 {
                    return None;
                }
                // One that is too large gives -1.
                *value = u64::try_from(ffi::PyLong_AsLongAndOverflow(field, &mut 0)).ok()?;
                *object = field;
            }
        }
        Some([latest[0].1, latest[1].1, latest[2].1])
    };
    rows.extend((0..items.len()).map_while(row));
    rows
}

/// The base of NIXL's three kinds of list. A subclass tells which it is by `_FORM`.
#[pyclass(subclass, eq, name = "NixlDescs", module = "tensorweir._native")]
#[derive(PartialEq)]
pub(super) struct Descs(pub(super) nixl::Descs);

impl Descs {
    fn check_index(&self, index: i64) -> PyResult<usize> {
        let count = self.0.rows.len();
        usize::try_from(index).ok().filter(|&index| index < count).ok_or_else(|| {
            PyIndexError::new_err(format!("index {index} is outside a list of {count} descriptors"))
        })
    }
}

#[pymethods]
impl Descs {
    #[new]
    #[classmethod]
    #[pyo3(signature = (r#type, descs = None, *, init_size = 0))]
    fn new(
        class: &Bound<'_, PyType>,
        r#type: usize,
        descs: Option<Any>,
        init_size: usize,
    ) -> PyResult<Self> {
        let (py, kind) = (class.py(), kind(r#type)?);
        let form = FORMS[class.getattr(intern!(py, "_FORM"))?.extract::<usize>()? % FORMS.len()];
        let of = |rows| Self(nixl::Descs::new(kind, form, rows));
        let zeros = |count| check_count(py, count).map(|()| of(vec![[0; 3]; count]));
        let Some(descs) = descs else { return zeros(init_size) };
        if let Ok(items) = descs.cast::<PyList>() {
            check_count(py, items.len())?;
            let mut list = of(if form == Form::Transfer { plain_rows(items) } else { Vec::new() });
            items.iter().skip(list.0.rows.len()).try_for_each(|item| list.append(&item))?;
            Ok(list)
        } else if descs.is_instance_of::<PyInt>() {
            zeros(descs.extract()?)
        } else if let Ok(other) = descs.cast::<Self>() {
            let other = &other.try_borrow()?.0;
            Ok(if other.form == form { Self(other.clone()) } else { of(other.rows.clone()) })
        } else {
            let array = Rows::new(descs)?;
            let mut rows = raw::roomy(array.get().len());
            rows.extend_from_slice(array.get());
            Ok(of(rows))
        }
    }

    #[staticmethod]
    fn _from_bytes(bytes: Any) -> PyResult<Self> {
        let serialized = octets("serialized descriptors", bytes)?;
        brief(bytes.py(), || nixl::Descs::from_bytes(&serialized)).map(Self)
    }

    fn _to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    #[getter]
    fn _kind(&self) -> usize {
        self.0.kind as usize
    }

    #[getter]
    fn _form(&self) -> usize {
        self.0.form as usize
    }

    #[pyo3(name = "descCount")]
    fn count(&self) -> usize {
        self.0.rows.len()
    }

    fn __getitem__<'py>(&self, py: Python<'py>, index: i64) -> PyResult<Bound<'py, PyTuple>> {
        let index = self.check_index(index)?;
        let ([address, len, device], tag) = (self.0.rows[index], self.0.tag(index));
        match self.0.form {
            Form::Transfer => (address, len, device).into_pyobject(py),
            Form::Registration => (address, len, device, PyBytes::new(py, tag)).into_pyobject(py),
            Form::Remote => (address, len, device, String::from_utf8_lossy(tag)).into_pyobject(py),
        }
    }

    fn __setitem__(&mut self, index: i64, item: Any) -> PyResult<()> {
        let (index, (desc, tag)) = (self.check_index(index)?, parse(self.0.form, item)?);
        if let Some(tag) = tag {
            self.0.set_tag(index, &octets("a descriptor's fourth field", &tag)?);
        }
        self.0.rows[index] = desc;
        Ok(())
    }

    #[inline]
    fn append(&mut self, item: Any) -> PyResult<()> {
        let (desc, tag) = parse(self.0.form, item)?;
        if let Some(tag) = tag {
            self.0.set_tag(self.0.rows.len(), &octets("a descriptor's fourth field", &tag)?);
        }
        self.0.rows.push(desc);
        Ok(())
    }

    fn index(&self, item: Any) -> PyResult<usize> {
        let (desc, _) = parse(self.0.form, item)?;
        let found = self.0.rows.iter().position(|row| *row == desc);
        brief(item.py(), || found.ok_or_else(|| Status::NotFound.error("it is not in the list")))
    }

    #[pyo3(name = "remDesc")]
    fn remove(&mut self, index: i64) -> PyResult<()> {
        self.check_index(index).map(|index| self.0.remove(index))
    }

    fn clear(&mut self) {
        self.0 = nixl::Descs::new(self.0.kind, self.0.form, Vec::new());
    }
}
