//! The bindings of `tensorweir::residency`.

mod block;
mod cache;
mod checkpoint;
mod lend;
mod stats;
mod task;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<block::Block>()?;
    module.add_class::<block::Form>()?;
    module.add_class::<cache::BlockCache>()?;
    module.add_class::<checkpoint::StoredTensor>()?;
    module.add_class::<stats::CacheStats>()?;
    module.add_class::<task::Task>()?;
    module.add_function(wrap_pyfunction!(cache::slot_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(cache::size_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(cache::available_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::open_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::read_parts, module)?)
}
