//! Loading libibverbs.
//!
//! Many of its calls exist twice, for the structures of version 1.0 and for today's, so each is asked
//! for by version. The calls of the data path are not symbols, but pointers in a device's context.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::sys::*;

macro_rules! library {
    ($($name:ident $version:literal ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub(crate) ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
            pub(crate) ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> c_uint>,
        }

        impl Library {
            /// # Safety
            /// `handle` must be libibverbs, and never be closed.
            unsafe fn find(handle: *mut c_void) -> Result<Self, String> {
                // SAFETY: each symbol has this type in this version, and null is a missing one.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!(stringify!($name), "\0"), $version)
                            .ok_or(concat!("libibverbs lacks ", stringify!($name), "; it needs rdma-core 32"))?,)*
                        ibv_reg_dmabuf_mr: symbol(handle, "ibv_reg_dmabuf_mr\0", c"IBVERBS_1.12"),
                        ibv_is_fork_initialized: symbol(handle, "ibv_is_fork_initialized\0", c"IBVERBS_1.13"),
                    })
                }
            }
        }
    };
}

type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

library! {
    ibv_get_device_list c"IBVERBS_1.1" (*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list c"IBVERBS_1.1" (*mut *mut ibv_device);
    ibv_open_device c"IBVERBS_1.1" (*mut ibv_device) -> *mut ibv_context;
    ibv_close_device c"IBVERBS_1.1" (*mut ibv_context) -> c_int;
    ibv_query_device c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port c"IBVERBS_1.1" (*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex c"IBVERBS_1.11" (*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_get_async_event c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event c"IBVERBS_1.1" (*mut ibv_async_event);
    ibv_event_type_str c"IBVERBS_1.1" (ibv_event_type) -> *const c_char;
    ibv_wc_status_str c"IBVERBS_1.1" (ibv_wc_status) -> *const c_char;
    ibv_alloc_pd c"IBVERBS_1.1" (*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd c"IBVERBS_1.1" (*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2 c"IBVERBS_1.8" (*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr c"IBVERBS_1.1" (*mut ibv_mr) -> c_int;
    ibv_create_comp_channel c"IBVERBS_1.0" (*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel c"IBVERBS_1.0" (*mut ibv_comp_channel) -> c_int;
    ibv_create_cq c"IBVERBS_1.1" (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq c"IBVERBS_1.1" (*mut ibv_cq) -> c_int;
    ibv_get_cq_event c"IBVERBS_1.1" (*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events c"IBVERBS_1.1" (*mut ibv_cq, c_uint);
    ibv_create_qp c"IBVERBS_1.1" (*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp c"IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp c"IBVERBS_1.1" (*mut ibv_qp) -> c_int;
}

/// # Safety
/// `F` must be the symbol's type, a function pointer, and `name` must end with a zero.
unsafe fn symbol<F: Copy>(handle: *mut c_void, name: &str, version: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let found = libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr());
        (!found.is_null()).then(|| std::mem::transmute_copy(&found))
    }
}

static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();

pub(crate) fn load() -> io::Result<&'static Library> {
    let load = || {
        // SAFETY: this is rdma-core's library, and it is never closed.
        unsafe {
            let handle = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                return Err(text(libc::dlerror()) + "; install libibverbs and its providers");
            }
            Library::find(handle)
        }
    };
    LIBRARY.get_or_init(load).as_ref().map_err(|cause| io::Error::other(cause.clone()))
}

/// The library, for those who have one of its objects.
pub(crate) fn loaded() -> &'static Library {
    LIBRARY.get().and_then(|loaded| loaded.as_ref().ok()).expect("an object was made with it")
}

/// # Safety
/// `text` must be a C string.
pub(crate) unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// A pointer to one of the library's objects, all of which any thread may use.
pub(crate) struct Raw<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// The result of a call that returns null and sets `errno` when it fails.
    pub(crate) fn new(made: *mut T) -> io::Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// The result of a call that returns its error, which some providers negate.
pub(crate) fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.abs())) }
}

/// Has reads of a descriptor fail when they would block.
pub(crate) fn never_block(fd: c_int) -> io::Result<()> {
    // SAFETY: this changes only a flag of the descriptor.
    let code = unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) };
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
