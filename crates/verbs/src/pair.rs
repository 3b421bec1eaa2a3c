//! Reliable connected queue pairs, for reads, writes and binding windows.

use std::mem::{MaybeUninit, zeroed};
use std::sync::Arc;
use std::{io, ptr};

use crate::library::{Raw, check, loaded};
use crate::sys::*;
use crate::{CompletionQueue, Device, Gid, Window};

/// The most requests in one post.
pub const MAX_CHAIN: usize = 64;

/// 4.096 us times two to this, for each try: about a second in all before a dead link is given up.
const ACK_TIMEOUT: u8 = 15;
/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;

/// What one end of a connection must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Its queue pair's number.
    pub number: u32,
    /// The sequence number of its first packet, in 24 bits.
    pub first_packet: u32,
    /// Its port's address on InfiniBand.
    pub lid: u16,
    /// Its port's address everywhere.
    pub gid: Gid,
    /// Its port's MTU.
    pub mtu_bytes: u32,
    /// How many reads it serves, and asks for, at once.
    pub reads: u8,
}

/// How packets leave.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The row of the port's GID that they come from, if they carry GIDs.
    pub gid_index: Option<u8>,
    /// For RoCE, the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    /// The priority on the link.
    pub service_level: u8,
}

/// One read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Whether bytes go to the other end.
    pub is_write: bool,
    /// The bytes in this process.
    pub local_address: u64,
    /// The key of their region.
    pub local_key: u32,
    /// The bytes at the other end.
    pub remote_address: u64,
    /// The key of their region or window.
    pub remote_key: u32,
    /// With 0, no address or key is looked at.
    pub len_bytes: u32,
}

/// One end of a connection. Once it has been dropped, none of its requests touches memory.
pub struct QueuePair {
    raw: Raw<ibv_qp>,
    port: u8,
    queue: Arc<CompletionQueue>,
    _with: Box<dyn Send + Sync>,
}

impl QueuePair {
    /// A pair with room for `depth` requests. Events name it by `id`, and `with` is dropped after it.
    pub fn new(
        queue: &Arc<CompletionQueue>,
        port: u8,
        depth: u32,
        id: u64,
        with: Box<dyn Send + Sync>,
    ) -> io::Result<Arc<Self>> {
        let mut wanted = ibv_qp_init_attr {
            qp_context: id as *mut _,
            send_cq: queue.raw.get(),
            recv_cq: queue.raw.get(),
            srq: ptr::null_mut(),
            // Nothing is ever received, but some devices refuse a queue of no length.
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queue are live, and the id is never used as a pointer.
        let raw = unsafe { (loaded().ibv_create_qp)(queue.device().domain.get(), &mut wanted) };
        let pair = Self { raw: Raw::new(raw)?, port, queue: queue.clone(), _with: with };
        pair.modify(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, |it| {
            it.port_num = port;
            it.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        })?;
        Ok(Arc::new(pair))
    }

    pub(crate) fn device(&self) -> &Device {
        self.queue.device()
    }

    /// Its number on its device.
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live, and its number does not change.
        unsafe { (*self.raw.get()).qp_num }
    }

    fn modify(&self, state: u32, mask: u32, set: impl FnOnce(&mut ibv_qp_attr)) -> io::Result<()> {
        // SAFETY: zeros are valid attributes.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { zeroed() } };
        set(&mut attributes);
        let mask = (mask | IBV_QP_STATE) as i32;
        // SAFETY: the pair is live.
        check(unsafe { (loaded().ibv_modify_qp)(self.raw.get(), &mut attributes, mask) })
    }

    /// Connects it, with the smaller of each limit that the two ends have.
    pub fn connect(&self, own: &Endpoint, other: &Endpoint, route: Route) -> io::Result<()> {
        let reads = own.reads.min(other.reads).max(1);
        let to_receive = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        self.modify(IBV_QPS_RTR, to_receive, |it| {
            it.path_mtu = own.mtu_bytes.min(other.mtu_bytes).max(256).ilog2() - 7;
            (it.dest_qp_num, it.rq_psn) = (other.number, other.first_packet);
            (it.max_dest_rd_atomic, it.min_rnr_timer) = (reads, 12);
            let to = &mut it.ah_attr;
            (to.dlid, to.sl, to.port_num) = (other.lid, route.service_level, self.port);
            if let Some(index) = route.gid_index {
                (to.is_global, to.grh.dgid.raw, to.grh.sgid_index) = (1, other.gid, index);
                (to.grh.hop_limit, to.grh.traffic_class) = (255, route.traffic_class);
            }
        })?;
        let to_send = IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_SQ_PSN
            | IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(IBV_QPS_RTS, to_send, |it| {
            (it.timeout, it.retry_cnt, it.rnr_retry) = (ACK_TIMEOUT, RETRIES, RETRIES);
            (it.sq_psn, it.max_rd_atomic) = (own.first_packet, reads);
        })
    }

    /// Stops it for good. It serves its peer no more, and its own requests end as flushed.
    pub fn force_error(&self) {
        // This fails only on a device that has stopped altogether.
        let _ = self.modify(IBV_QPS_ERR, 0, |_| ());
    }

    /// Posts up to [`MAX_CHAIN`] requests at once, with the ids that `id` gives their positions. Only
    /// the last, and any that fails, is reported. After an error some may have been posted.
    pub fn post(&self, requests: &[Request], id: impl Fn(usize) -> u64) -> io::Result<()> {
        self.post_chain(requests, id, |request, raw, piece| {
            raw.opcode = if request.is_write { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ };
            (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey) =
                (request.remote_address, request.remote_key);
            let Request { local_address: addr, len_bytes: length, local_key: lkey, .. } = *request;
            (raw.sg_list, raw.num_sge) =
                (piece.write(ibv_sge { addr, length, lkey }), (length > 0).into());
        })
    }

    /// The same for requests that open windows.
    pub fn bind(&self, windows: &[Window], id: impl Fn(usize) -> u64) -> io::Result<()> {
        self.post_chain(windows, id, |window, raw, _| {
            let (mr, addresses) = (window.region.raw.get(), &window.addresses);
            let (addr, length) = (addresses.start, addresses.end - addresses.start);
            let bind_info = ibv_mw_bind_info {
                mr,
                addr,
                length,
                mw_access_flags: window.rights.remote_flags(),
            };
            raw.opcode = IBV_WR_BIND_MW;
            raw.__bindgen_anon_2.bind_mw = ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
                mw: window.raw.get(),
                rkey: window.key,
                bind_info,
            };
        })
    }

    #[inline]
    fn post_chain<T>(
        &self,
        items: &[T],
        id: impl Fn(usize) -> u64,
        fill: impl Fn(&T, &mut ibv_send_wr, &mut MaybeUninit<ibv_sge>),
    ) -> io::Result<()> {
        assert!((1..=MAX_CHAIN).contains(&items.len()), "a chain is empty or too long");
        let mut chain =
            [const { MaybeUninit::<(ibv_send_wr, MaybeUninit<ibv_sge>)>::uninit() }; MAX_CHAIN];
        let mut next: *mut ibv_send_wr = ptr::null_mut();
        for (position, (item, place)) in items.iter().zip(&mut chain).enumerate().rev() {
            let send_flags = if next.is_null() { IBV_SEND_SIGNALED } else { 0 };
            // SAFETY: zeros are a valid request.
            let raw = ibv_send_wr { wr_id: id(position), next, send_flags, ..unsafe { zeroed() } };
            let (raw, piece) = place.write((raw, MaybeUninit::uninit()));
            fill(item, raw, piece);
            next = raw;
        }
        let post = self.device().calls().post_send.expect("every provider has it");
        // SAFETY: the pair is live, and the provider copies the chain before it returns. The NIC
        // checks every key.
        check(unsafe { post(self.raw.get(), next, &mut ptr::null_mut()) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: its windows hold it, and so have been destroyed.
        unsafe { (loaded().ibv_destroy_qp)(self.raw.get()) };
    }
}
