//! A device, with its one protection domain: its limits, its ports and its events.

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use crate::library::{Raw, check, load, loaded, never_block, text};
use crate::sys::*;

/// Calls `visit` with each device that speaks InfiniBand's transport, and its name.
fn each_device(mut visit: impl FnMut(*mut ibv_device, String)) -> io::Result<()> {
    let (library, mut count) = (load()?, 0);
    // SAFETY: the list has `count` live devices until it is freed.
    unsafe {
        let list = Raw::new((library.ibv_get_device_list)(&mut count))?;
        for &device in std::slice::from_raw_parts(list.get(), count as usize) {
            if (*device).transport_type == IBV_TRANSPORT_IB {
                visit(device, text((*device).name.as_ptr()));
            }
        }
        (library.ibv_free_device_list)(list.get());
    }
    Ok(())
}

/// The InfiniBand and RoCE devices of this machine.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    each_device(|_, name| names.push(name)).map(|()| names)
}

/// What a device says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Its maker's PCI id.
    pub vendor: u32,
    /// How many ports it has, numbered from 1.
    pub ports: u8,
    /// Queue pairs on it.
    pub queue_pairs: u32,
    /// Requests in one send queue.
    pub requests: u32,
    /// Completion queues on it.
    pub completion_queues: u32,
    /// Entries in one completion queue.
    pub completions: u32,
    /// Memory regions on it.
    pub regions: u32,
    /// The length of one region.
    pub region_bytes: u64,
    /// The page sizes that it can translate, a bit for each.
    pub page_sizes: u64,
    /// Reads that a queue pair may have asked for, and may be serving.
    pub reads: u8,
    /// Whether it has memory windows that are bound to one queue pair.
    pub has_windows: bool,
}

/// A port as it is now.
#[derive(Clone, Copy, Debug)]
pub struct PortState {
    /// Whether it carries traffic.
    pub is_active: bool,
    /// RoCE, as opposed to InfiniBand.
    pub is_ethernet: bool,
    /// Its address in its InfiniBand subnet.
    pub lid: u16,
    /// The payload of one packet.
    pub mtu_bytes: u32,
    /// The longest message.
    pub message_bytes: u32,
    /// The length of its table of GIDs.
    pub gids: u32,
    /// Whether even packets within its subnet must carry GIDs, as on a virtual function.
    pub needs_gids: bool,
}

/// An address of a port. For RoCE it is an IPv6 address, or an IPv4 one mapped into those.
pub type Gid = [u8; 16];

/// A row of a port's table of GIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its row.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// Whether it is for RoCE v1, which no router passes.
    pub is_roce_v1: bool,
}

/// Something that has happened to a device. Objects are named by the ids that they were made with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A queue pair has failed, for this reason.
    PairFailed(u64, String),
    /// A completion queue has failed.
    QueueFailed(u64),
    /// This port no longer carries traffic.
    PortDown(u8),
    /// The whole device has failed.
    DeviceFailed,
    /// Anything else.
    Other,
}

struct Context(Raw<ibv_context>);

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made from it has been destroyed.
        unsafe { (loaded().ibv_close_device)(self.0.get()) };
    }
}

/// Some drivers claim windows that their provider cannot make.
fn can_make_window(domain: &Raw<ibv_pd>) -> bool {
    // SAFETY: the domain and its context are live, and the window is freed once.
    unsafe {
        let calls = &(*(*domain.get()).context).ops;
        let Some((make, free)) = calls.alloc_mw.zip(calls.dealloc_mw) else { return false };
        Raw::new(make(domain.get(), IBV_MW_TYPE_2)).is_ok_and(|window| free(window.get()) == 0)
    }
}

/// An open device.
pub struct Device {
    pub(crate) domain: Raw<ibv_pd>,
    context: Context,
    limits: Limits,
    sysfs: PathBuf,
}

impl Device {
    /// Opens a device by its name.
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let mut opened = Err(io::ErrorKind::NotFound.into());
        each_device(|device, its| {
            if its == name {
                // SAFETY: the device is live during this call.
                opened = Raw::new(unsafe { (loaded().ibv_open_device)(device) }).map(Context);
            }
        })?;
        let context = opened?;
        let raw = context.0.get();
        // SAFETY: the context is open, and keeps its device live. Zeros are valid attributes.
        let (found, sysfs, domain) = unsafe {
            let mut found: ibv_device_attr = zeroed();
            check((loaded().ibv_query_device)(raw, &mut found))?;
            never_block((*raw).async_fd)?;
            let sysfs = text((*(*raw).device).ibdev_path.as_ptr());
            (found, sysfs.into(), Raw::new((loaded().ibv_alloc_pd)(raw))?)
        };
        let windows = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let limits = Limits {
            vendor: found.vendor_id,
            ports: found.phys_port_cnt,
            queue_pairs: found.max_qp as u32,
            requests: found.max_qp_wr as u32,
            completion_queues: found.max_cq as u32,
            completions: found.max_cqe as u32,
            regions: found.max_mr as u32,
            region_bytes: found.max_mr_size,
            page_sizes: found.page_size_cap,
            reads: found.max_qp_rd_atom.min(found.max_qp_init_rd_atom).clamp(1, 128) as u8,
            has_windows: found.device_cap_flags & windows != 0 && can_make_window(&domain),
        };
        Ok(Arc::new(Self { domain, context, limits, sysfs }))
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.context.0.get()
    }

    pub(crate) fn calls(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table of calls does not change.
        unsafe { &(*self.context()).ops }
    }

    /// What it says of itself.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Its folder in sysfs.
    pub fn sysfs(&self) -> &std::path::Path {
        &self.sysfs
    }

    /// The descriptor whose closing destroys all that was made on it.
    pub fn command_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context()).cmd_fd) }
    }

    /// Whether private memory stays where the NIC has it when the process forks. On an old kernel the
    /// parent's next store would move it to another page.
    pub fn survives_fork(&self) -> bool {
        // SAFETY: the call takes no arguments. Any answer but 0 is a way of being safe.
        loaded().ibv_is_fork_initialized.is_some_and(|ask| unsafe { ask() } != 0)
    }

    /// Asks about a port.
    pub fn port(&self, port: u8) -> io::Result<PortState> {
        const NEEDS_GIDS: u8 = 1;
        // SAFETY: the context is open, and zeros are valid attributes.
        let found = unsafe {
            let mut found: ibv_port_attr = zeroed();
            check((loaded().ibv_query_port)(self.context(), port, &mut found)).map(|()| found)?
        };
        Ok(PortState {
            is_active: found.state == IBV_PORT_ACTIVE,
            is_ethernet: u32::from(found.link_layer) == IBV_LINK_LAYER_ETHERNET,
            lid: found.lid,
            mtu_bytes: 128 << found.active_mtu.min(IBV_MTU_4096),
            message_bytes: found.max_msg_sz,
            gids: found.gid_tbl_len as u32,
            needs_gids: found.flags & NEEDS_GIDS != 0,
        })
    }

    /// A row of a port's table of GIDs, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (query, size) = (loaded()._ibv_query_gid_ex, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, zeros are a valid entry, and any bytes are a valid GID.
        let (gid, kind) = unsafe {
            let mut found: ibv_gid_entry = zeroed();
            check(query(self.context(), port.into(), index.into(), &mut found, 0, size)).ok()?;
            (found.gid.raw, found.gid_type)
        };
        (gid != [0; 16]).then_some(GidEntry {
            index,
            gid,
            is_roce_v1: kind == IBV_GID_TYPE_ROCE_V1,
        })
    }

    /// The next event, if there is one. The device's descriptor is readable while there is.
    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let library = loaded();
        // SAFETY: the context is open. An event's object is not destroyed before it is acknowledged,
        // and its type says which field of the union is set.
        unsafe {
            let mut raw: ibv_async_event = zeroed();
            if (library.ibv_get_async_event)(self.context(), &mut raw) != 0 {
                let cause = io::Error::last_os_error();
                return if cause.kind() == io::ErrorKind::WouldBlock {
                    Ok(None)
                } else {
                    Err(cause)
                };
            }
            let event = match raw.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    let cause = text((library.ibv_event_type_str)(raw.event_type));
                    Event::PairFailed((*raw.element.qp).qp_context as u64, cause)
                }
                IBV_EVENT_CQ_ERR => Event::QueueFailed((*raw.element.cq).cq_context as u64),
                IBV_EVENT_PORT_ERR => Event::PortDown(raw.element.port_num as u8),
                IBV_EVENT_DEVICE_FATAL => Event::DeviceFailed,
                _ => Event::Other,
            };
            (library.ibv_ack_async_event)(&mut raw);
            Ok(Some(event))
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made in the domain holds the device, and so has been destroyed.
        unsafe { (loaded().ibv_dealloc_pd)(self.domain.get()) };
    }
}
