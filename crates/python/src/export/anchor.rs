//! Keeping a torch storage's bytes in place for a while.
//!
//! `resize_` and `share_memory_` free a storage's bytes however many references it has. So while it
//! is anchored, the allocation belongs to a *keeper* storage of ours, and the user's storage only
//! points at it: torch refuses to resize that, and moving it frees nothing. Afterwards the
//! allocation is swapped back, and FSDP can resize it as before.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorweir_memory::Lock;

/// By the address of the storage's Python object. Locked only under the GIL, and never over a call.
static ANCHORS: Lock<BTreeMap<usize, Weak<Anchor>>> = Lock::new(BTreeMap::new());

/// Must be dropped under the GIL.
pub(super) struct Anchor {
    storage: Py<PyAny>,
    /// `None` for a storage that was locked for good instead.
    keeper: Option<Py<PyAny>>,
}

/// Has torch refuse to resize a storage from now on, as it does for any that numpy has seen.
fn lock(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    static LOCK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOCK.import(storage.py(), "tensorweir.torch._memory", "_lock_storage")?
        .call1((storage,))
        .map(drop)
}

impl Anchor {
    /// The one anchor of a tensor's storage.
    pub(super) fn of(tensor: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        static MAKE_ALIAS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, key) = (storage.py(), storage.as_ptr() as usize);
        let swap = intern!(py, "_swap_data_ptr_");
        // torch finds shared and pinned memory through the allocation, so those must keep theirs.
        let can_swap = storage.hasattr(swap)?
            && !storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_pinned"))?.is_truthy()?;
        let make_alias =
            MAKE_ALIAS.import(py, "torch._C", "_construct_storage_from_data_pointer")?;
        // Nothing from here to the insertion lets another thread run while the swap is unrecorded.
        if let Some(anchor) = ANCHORS.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(anchor);
        }
        let mut keeper = None;
        if can_swap {
            let address = storage.call_method0(intern!(py, "data_ptr"))?;
            let len_bytes = storage.call_method0(intern!(py, "nbytes"))?;
            let alias =
                make_alias.call1((address, storage.getattr(intern!(py, "device"))?, len_bytes))?;
            storage.call_method1(swap, (&alias,))?;
            keeper = Some(alias.unbind());
        } else {
            lock(storage)?;
        }
        let anchor = Arc::new(Self { storage: storage.clone().unbind(), keeper });
        ANCHORS.lock().insert(key, Arc::downgrade(&anchor));
        Ok(anchor)
    }

    /// Keeps the storage from being resized even after the anchor has gone. A long anchor needs
    /// this, since it hides the lock that a `.numpy()` made meanwhile would rely on.
    pub(super) fn lock_for_good(&self, py: Python<'_>) -> PyResult<()> {
        self.keeper.as_ref().map_or(Ok(()), |keeper| lock(keeper.bind(py)))
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        ANCHORS.lock().remove(&(self.storage.as_ptr() as usize));
        let Some(keeper) = self.keeper.take() else { return };
        let swap_back = |py: Python<'_>| -> PyResult<()> {
            let address =
                |storage: &Py<PyAny>| storage.bind(py).call_method0(intern!(py, "data_ptr"));
            if address(&self.storage)?.eq(address(&keeper)?)? {
                self.storage.bind(py).call_method1(intern!(py, "_swap_data_ptr_"), (&keeper,))?;
            }
            Ok(())
        };
        if !matches!(Python::try_attach(swap_back), Some(Ok(()))) {
            // The user's storage may still point at it.
            std::mem::forget(keeper);
        }
    }
}
