//! The bindings of `tensorweir::experts`. `tensorweir.torch` adds autograd to them.

mod exchange;
mod scope;
mod tensors;

use std::ops::Deref;

use pyo3::prelude::*;

/// A value that is dropped without the GIL, since that may wait for other ranks.
struct Lingering<T: Send>(Option<T>);

impl<T: Send> From<T> for Lingering<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Lingering<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send> Drop for Lingering<T> {
    fn drop(&mut self) {
        // With no interpreter left, it is dropped in place. After a fork its drop does nothing.
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<scope::Scope>()?;
    module.add_class::<exchange::Exchange>()?;
    module.add_class::<exchange::Route>()
}
