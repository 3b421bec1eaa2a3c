//! `Exchange` and `Route`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorweir::experts::{self, Call, Needs};
use tensorweir::{DType, Device, Error, Tensor};

use super::Lingering;
use super::tensors::{Raised, Tensors};
use crate::arguments::{Any, wrong_type};
use crate::device::torch_stream;
use crate::errors::OrRaise;
use crate::interpreter::{blocking, call};

type Pair = (Py<PyAny>, Option<Py<PyAny>>);

/// All that the later calls for one dispatch need.
#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Route {
    route: experts::Route,
    device: Device,
}

impl Route {
    fn tensor<T: bytemuck::Pod>(
        &self,
        py: Python<'_>,
        values: &[T],
        dtype: DType,
    ) -> PyResult<Py<PyAny>> {
        call(py, || {
            let (mut tensors, mut raised) = (Tensors::default(), Raised::default());
            let tensor = tensors.allocate(&mut raised, self.device, (&[values.len()], &dtype));
            let (tensor, bytes) = (raised.or(tensor.or_raise(py))?, bytemuck::cast_slice(values));
            match self.device.is_host() {
                true => tensor.memory().write(0, bytes),
                false => {
                    torch_stream(py, self.device)?.upload(tensor.memory(), bytes).or_raise(py)?
                }
            }
            tensors.give(py, tensor)
        })
    }
}

#[pymethods]
impl Route {
    /// Whether any rank wants the gradient of its tokens, and of its weights.
    #[getter]
    fn needs(&self) -> (bool, bool) {
        (self.route.needs().rows, self.route.needs().weights)
    }

    #[getter]
    fn paths(&self) -> Vec<Option<&'static str>> {
        self.route.paths().iter().map(|path| path.map(|path| path.name())).collect()
    }

    #[getter]
    fn sizes(&self) -> Vec<u32> {
        self.route.counts().to_vec()
    }

    fn counts(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let counts: Vec<i64> = self.route.counts().iter().map(|&count| count.into()).collect();
        self.tensor(py, &counts, DType::I64)
    }

    fn offsets(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut ends = self.route.counts().to_vec();
        (1..ends.len()).for_each(|expert| ends[expert] += ends[expert - 1]);
        self.tensor(py, &ends, DType::I32)
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.tensor(py, &self.route.weights(), DType::F32)
    }
}

/// One layer's calls, without autograd.
#[pyclass(frozen, module = "tensorweir._native")]
pub(super) struct Exchange(pub(super) Lingering<experts::Exchange>);

impl Exchange {
    /// Makes a call on the device of the first tensor that `borrow` takes, which also gives the
    /// call's other arguments. If it cannot, the other ranks are told.
    fn run<A: Send, R: Send, P>(
        &self,
        py: Python<'_>,
        borrow: impl FnOnce(&mut Tensors) -> PyResult<(Tensor, A)>,
        body: impl FnOnce(Call<'_>, &Tensor, A) -> tensorweir::Result<R> + Send,
        give: impl FnOnce(&mut Tensors, Device, R) -> PyResult<P>,
    ) -> PyResult<P> {
        call(py, || {
            let (mut tensors, mut raised) = (Tensors::default(), Raised::default());
            let borrowed = borrow(&mut tensors).and_then(|(first, rest)| {
                Ok((torch_stream(py, first.memory().device())?, first, rest))
            });
            let (mut stream, first, rest) = borrowed.map_err(|cause| self.refuse(py, cause))?;
            let device = stream.device();
            let result = blocking(py, || {
                let allocate = &mut |shape: &[usize], dtype: &DType| {
                    tensors.allocate(&mut raised, device, (shape, dtype))
                };
                body(self.0.on(&mut stream).allocate_with(allocate), &first, rest)
            });
            give(&mut tensors, device, raised.or(result)?)
        })
    }

    fn refuse(&self, py: Python<'_>, cause: PyErr) -> PyErr {
        let error = Error::invalid(cause.value(py));
        let refuse = || Err::<(), _>(self.0.on(&mut Device::Cpu.stream()?).refuse(error));
        match blocking(py, refuse) {
            Err(told) if told.is_instance_of::<PyValueError>(py) => {
                PyErr::from_type(cause.get_type(py), told.value(py).to_string())
            }
            other => other.err().unwrap_or(cause),
        }
    }
}

fn route<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<&'a experts::Route> {
    let route = value.cast::<Route>();
    Ok(&route.map_err(|_| wrong_type("routed", "what dispatch returned", value))?.get().route)
}

#[pymethods]
impl Exchange {
    fn dispatch(
        &self,
        x: Any,
        expert_ids: Any,
        weights: Any,
        needs: (bool, bool),
    ) -> PyResult<(Py<PyAny>, Route)> {
        let (py, needs) = (x.py(), Needs { rows: needs.0, weights: needs.1 });
        self.run(
            py,
            |its| {
                let x = its.borrow("x", x)?;
                Ok((x, (its.borrow("expert_ids", expert_ids)?, its.borrow("weights", weights)?)))
            },
            |call, x, (ids, weights)| call.needing(needs).dispatch(x, &ids, &weights),
            |its, device, it| Ok((its.give(py, it.tokens)?, Route { route: it.route, device })),
        )
    }

    /// The sums, and whether any rank wants the gradient of its `expert_output`.
    fn combine(
        &self,
        expert_output: Any,
        routed: Any,
        weighted: bool,
        needs_gradient: bool,
    ) -> PyResult<(Py<PyAny>, bool)> {
        let (py, needs) = (routed.py(), Needs { rows: needs_gradient, weights: false });
        self.run(
            py,
            |its| Ok((its.borrow("expert_output", expert_output)?, route(routed)?)),
            |call, output, route| call.needing(needs).weighted(weighted).combine(output, route),
            |its, _, it| Ok((its.give(py, it.rows)?, it.needs.rows)),
        )
    }

    /// The gradients of the experts' output and, if that is given, of its rows' weights.
    fn combine_backward(
        &self,
        gradient: Any,
        routed: Any,
        weighted: bool,
        expert_output: Option<Any>,
    ) -> PyResult<Pair> {
        let py = routed.py();
        self.run(
            py,
            |its| {
                let output = expert_output.map(|it| its.borrow("expert_output", it)).transpose()?;
                Ok((its.borrow("the gradient", gradient)?, (route(routed)?, output)))
            },
            |call, gradient, (route, output)| {
                call.weighted(weighted).combine_backward(gradient, route, output.as_ref())
            },
            |its, _, it| pair(py, its, it.rows, it.weights),
        )
    }

    /// The gradients of the tokens and, given that of the rows' weights, of the slots' weights.
    fn dispatch_backward(
        &self,
        gradient: Any,
        routed: Any,
        of_weights: Option<Any>,
    ) -> PyResult<Pair> {
        let py = routed.py();
        self.run(
            py,
            |its| {
                let of_weights = of_weights.map(|it| its.borrow("the weights' gradient", it));
                let rest = (route(routed)?, of_weights.transpose()?);
                Ok((its.borrow("the gradient", gradient)?, rest))
            },
            |call, gradient, (route, of_weights)| {
                call.dispatch_backward(gradient, of_weights.as_ref(), route)
            },
            |its, _, it| pair(py, its, it.rows, it.slots),
        )
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

fn pair(py: Python<'_>, its: &mut Tensors, rows: Tensor, more: Option<Tensor>) -> PyResult<Pair> {
    Ok((its.give(py, rows)?, more.map(|more| its.give(py, more)).transpose()?))
}
