//! `Engine`, and what it tells of its peers.

use std::task::{Context, Poll};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use tensorweir::limits::{self, MAX_IN_FLIGHT};
use tensorweir::{RegionOptions, Target};

use crate::arguments::{self, Any, wrong_type};
use crate::bell::Bell;
use crate::errors::OrRaise;
use crate::export::export;
use crate::handle::Handle;
use crate::interpreter::{blocking, call};
use crate::ops::{Batch, Request};
use crate::region::Region;
use crate::transfer::Transfer;

/// A larger plan is made without the GIL. A smaller one is made faster than another thread would
/// give the GIL back.
const SPANS_UNDER_GIL: usize = 16_384;

/// Another engine. Two are equal if they are the same engine.
#[pyclass(frozen, eq, hash, module = "tensorweir")]
#[derive(PartialEq, Hash)]
pub(crate) struct Peer(tensorweir::Peer);

#[pymethods]
impl Peer {
    #[getter]
    fn id(&self) -> String {
        self.0.id()
    }

    #[getter]
    fn pid(&self) -> u32 {
        self.0.pid()
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}

/// A message from a peer.
#[pyclass(frozen, get_all, module = "tensorweir")]
pub(crate) struct Notification {
    peer: Py<Peer>,
    payload: Py<PyBytes>,
}

#[pymethods]
impl Notification {
    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("Notification({}, from {})", self.payload.bind(py).repr()?, self.peer.get().0))
    }
}

fn to_python(py: Python<'_>, notes: Vec<tensorweir::Notification>) -> PyResult<Vec<Notification>> {
    let convert = |note: tensorweir::Notification| {
        let payload = PyBytes::new(py, &note.payload).unbind();
        Ok(Notification { peer: Py::new(py, Peer(note.peer))?, payload })
    };
    notes.into_iter().map(convert).collect()
}

/// Serves its regions to peers, and moves tensors to and from theirs. Any thread may call it.
#[pyclass(frozen, weakref, module = "tensorweir")]
pub(crate) struct Engine(pub(crate) tensorweir::Engine);

fn transfer(
    engine: &Bound<'_, Engine>,
    started: tensorweir::Result<tensorweir::Transfer>,
) -> PyResult<Transfer> {
    Ok(Transfer { transfer: started.or_raise(engine.py())?, _engine: engine.clone().unbind() })
}

fn submit(
    engine: &Bound<'_, Engine>,
    notify: Option<Any>,
    fill: impl FnOnce(&mut Batch) -> PyResult<()>,
) -> PyResult<Transfer> {
    let py = engine.py();
    call(py, || {
        let (payload, mut batch) = (notify.map(arguments::payload).transpose()?, Batch::default());
        fill(&mut batch)?;
        let (own, payload) = (&engine.get().0, payload.as_ref().map(|payload| payload.as_bytes()));
        let start = || own.submit(batch.ops.iter().cloned(), payload);
        let is_large = batch.spans > SPANS_UNDER_GIL;
        if is_large {
            batch.anchor(py)?;
        }
        let transfer = transfer(engine, if is_large { py.detach(start) } else { start() })?;
        let is_loose = !is_large && !transfer.transfer.is_done();
        let anchored = if is_loose { batch.anchor(py) } else { Ok(()) };
        // A caller who gets an exception has no way to cancel.
        anchored
            .and_then(|()| batch.bump_versions(py))
            .inspect_err(|_| py.detach(|| transfer.transfer.cancel()))?;
        Ok(transfer)
    })
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (*, host = None, port = None, transports = None, nics = None, timeout = None))]
    fn new(
        py: Python<'_>,
        host: Option<String>,
        port: Option<i128>,
        transports: Option<Any>,
        nics: Option<Any>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let mut options = arguments::engine_options(host, transports, nics, timeout)?;
        if let Some(port) = port {
            let wrong =
                |_| PyValueError::new_err(format!("port must be from 0 to 65535, not {port}"));
            options.port = port.try_into().map_err(wrong)?;
        }
        blocking(py, || tensorweir::Engine::with_options(options)).map(Self)
    }

    #[getter]
    fn id(&self) -> String {
        self.0.id()
    }

    /// The (host, port) pairs that its handles carry.
    #[getter]
    fn addresses(&self) -> Vec<(String, u16)> {
        self.0
            .addresses()
            .iter()
            .map(|address| (address.ip().to_string(), address.port()))
            .collect()
    }

    /// The TCP port that it listens on, if it does.
    #[getter]
    fn port(&self) -> Option<u16> {
        self.0.addresses().first().map(|address| address.port())
    }

    /// Opens a tensor, or a list of them, to peers that are given the region's handle.
    #[pyo3(signature = (tensors, writable = false, name = None))]
    fn register(
        this: &Bound<'_, Self>,
        tensors: Any,
        writable: bool,
        name: Option<String>,
    ) -> PyResult<Region> {
        let py = this.py();
        call(py, || {
            let (tensors, watched) = export(tensors)?;
            let tensors = watched.order(py, tensors)?;
            let options =
                RegionOptions { writable, name: name.unwrap_or_else(|| "unnamed".to_owned()) };
            let region = this.get().0.register(tensors, options).or_raise(py)?;
            watched.anchor(py, true)?;
            Ok(Region { region: region.leave_open(), watched, engine: this.clone().unbind() })
        })
    }

    /// Connects to a handle's owner and opens the handle, so that the first transfer need not.
    fn connect(&self, py: Python<'_>, handle: &Handle) -> PyResult<Peer> {
        blocking(py, || self.0.connect(&handle.0)).map(Peer)
    }

    /// Starts to copy the handle's tensors into `local`: a tensor, a list of them, or a Region.
    #[pyo3(signature = (handle, local, selection = None, *, notify = None))]
    fn read(
        this: &Bound<'_, Self>,
        handle: &Handle,
        local: Any,
        selection: Option<Any>,
        notify: Option<Any>,
    ) -> PyResult<Transfer> {
        submit(this, notify, |batch| {
            batch.add(this.py(), &Request::new(true, handle, local, selection)?)
        })
    }

    /// Starts to copy `local` into the handle's tensors.
    #[pyo3(signature = (handle, local, selection = None, *, notify = None))]
    fn write(
        this: &Bound<'_, Self>,
        handle: &Handle,
        local: Any,
        selection: Option<Any>,
        notify: Option<Any>,
    ) -> PyResult<Transfer> {
        submit(this, notify, |batch| {
            batch.add(this.py(), &Request::new(false, handle, local, selection)?)
        })
    }

    /// Starts Reads and Writes as one transfer. When all have succeeded, each owner gets `notify`.
    #[pyo3(signature = (operations, *, notify = None))]
    fn submit(this: &Bound<'_, Self>, operations: Any, notify: Option<Any>) -> PyResult<Transfer> {
        // A generator runs the caller's code, which must be over before any memory is borrowed.
        let operations =
            operations.try_iter()?.take(MAX_IN_FLIGHT + 1).collect::<PyResult<Vec<_>>>()?;
        limits::check(operations.len(), MAX_IN_FLIGHT, "operations in one transfer")
            .or_raise(this.py())?;
        submit(this, notify, |batch| {
            operations.iter().try_for_each(|op| batch.add(this.py(), Request::of(op)?))
        })
    }

    /// Sends a notification alone, to a Peer or to the owner of a Handle.
    fn notify(this: &Bound<'_, Self>, to: Any, payload: Any) -> PyResult<Transfer> {
        let peer = to.cast::<Peer>().map(|peer| Target::Peer(&peer.get().0));
        let target =
            peer.or_else(|_| to.cast::<Handle>().map(|handle| Target::Owner(&handle.get().0)));
        let target = target.map_err(|_| wrong_type("whom to notify", "a Peer or a Handle", to))?;
        transfer(this, this.get().0.notify(target, arguments::payload(payload)?.as_bytes()))
    }

    /// Waits for notifications and returns all that have arrived; none if the time is up.
    #[pyo3(signature = (timeout = None))]
    fn notifications(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Notification>> {
        let notes = match arguments::timeout(timeout)? {
            Some(Duration::ZERO) => call(py, || self.0.notifications(Duration::ZERO).or_raise(py)),
            timeout => blocking(py, || self.0.notifications(timeout)),
        };
        to_python(py, notes?)
    }

    /// The same as a coroutine, which loses nothing if it is cancelled.
    #[pyo3(signature = (timeout = None))]
    fn notifications_async<'py>(
        this: &Bound<'py, Self>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let seconds = arguments::timeout(timeout)?.map(|timeout| timeout.as_secs_f64());
        this.py().import("tensorweir._asyncio")?.call_method1("notifications", (this, seconds))
    }

    /// The notifications that have arrived. If there are none, the bell will ring when there may be.
    fn _poll(&self, py: Python<'_>, bell: &Bell, token: u64) -> PyResult<Vec<Notification>> {
        match std::pin::pin!(self.0.notifications_async())
            .poll(&mut Context::from_waker(&bell.waker(token)))
        {
            Poll::Ready(notes) => to_python(py, notes.or_raise(py)?),
            Poll::Pending => Ok(Vec::new()),
        }
    }

    /// Waits for peers to be lost and returns all that have been; none if the time is up.
    #[pyo3(signature = (timeout = None))]
    fn lost_peers(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Peer>> {
        let timeout = arguments::timeout(timeout)?;
        Ok(blocking(py, || self.0.lost_peers(timeout))?.into_iter().map(Peer).collect())
    }

    /// Stops listening, fails the transfers in flight and closes every region.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_raised))]
    fn __exit__(&self, py: Python<'_>, _raised: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
