//! The bindings of `tensorweir::experts`. `tensorweir.torch` adds autograd to them.

mod exchange;
mod scope;
mod tensors;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<scope::Scope>()?;
    module.add_class::<exchange::Exchange>()?;
    module.add_class::<exchange::Route>()
}
