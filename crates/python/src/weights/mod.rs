//! The bindings of `tensorweir::weights`. `tensorweir.torch` turns state dicts into their arguments.

mod manifest;
mod publish;
mod pull;

use pyo3::prelude::*;
use tensorweir::weights::{self, Shard, Weight};

use crate::errors::about;
use crate::export::{Watched, export_one};

/// Where a tensor lies in the whole of its name.
#[pyclass(frozen, eq, module = "tensorweir._native")]
#[derive(PartialEq)]
struct Placement(weights::Placement);

#[pymethods]
impl Placement {
    #[staticmethod]
    fn slice(offset: Vec<usize>, whole: Option<Vec<usize>>) -> Self {
        Self(weights::Placement::Slice { offset, whole })
    }

    /// Each shard is a dimension, a count, an index and a split factor.
    #[staticmethod]
    fn sharded(whole: Vec<usize>, shards: Vec<[usize; 4]>) -> Self {
        let shard =
            |[dim, count, index, split_factor]: [_; 4]| Shard { dim, count, index, split_factor };
        Self(weights::Placement::Sharded { whole, shards: shards.into_iter().map(shard).collect() })
    }
}

/// A name, a tensor, and its placement unless it is whole.
type Given<'py> = (String, Bound<'py, PyAny>, Option<Bound<'py, Placement>>);

fn borrow(given: Vec<Given<'_>>) -> PyResult<(Vec<Weight>, Watched)> {
    let mut watched = Watched::default();
    let weight = |(name, tensor, placement): Given<'_>| {
        let py = tensor.py();
        let tensor = export_one(&tensor, &mut watched)
            .map_err(|error| about(py, format_args!("{name:?}"), &error))?;
        let placement = placement.map(|it| it.get().0.clone()).unwrap_or_default();
        Ok(Weight { name, tensor, placement })
    };
    let weights = given.into_iter().map(weight).collect::<PyResult<_>>()?;
    Ok((weights, watched))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Placement>()?;
    module.add_class::<manifest::Manifest>()?;
    module.add_class::<publish::Published>()?;
    module.add_class::<pull::Puller>()?;
    module.add_class::<pull::Pull>()
}
