//! libibverbs, opened at run time. Each object keeps alive those that it was made from, so they
//! are destroyed in the order that the library needs.

mod alarms;
mod datagrams;
mod host;
mod membership;

use std::ffi::{CStr, c_int};
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, LazyLock};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use smallvec::SmallVec;

use self::alarms::{Mailbox, Mailboxes};
use super::budget::BATCH;
use super::hca::{Alarm, Datagrams, Group, Hca, QueuePair, Queues};
use super::sys::*;
use super::{Choice, Device, Gid, Port};
use crate::error::{Error, Result, refuse};
use crate::memory::Registration;
use crate::settings::Settings;

/// `_ibv_query_gid_ex`, which old libraries lack.
type QueryGid = unsafe extern "C" fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;

struct Verbs {
    library: Library,
    query_gid: Option<QueryGid>,
    keeps_pages_across_fork: bool,
}

static VERBS: LazyLock<Result<Verbs>> = LazyLock::new(|| {
    // SAFETY: the library of this name has the interface that `sys` declares, and is never unloaded.
    let loaded = unsafe {
        libloading::Library::new("libibverbs.so.1").and_then(|handle| {
            let query_gid = handle.get::<QueryGid>(b"_ibv_query_gid_ex\0").ok().map(|symbol| *symbol);
            let status = handle.get::<extern "C" fn() -> ibv_fork_status>(b"ibv_is_fork_initialized\0");
            let init = handle.get::<extern "C" fn() -> c_int>(b"ibv_fork_init\0")?;
            let keeps_pages_across_fork = host::prepare_for_fork(status.ok().map(|status| status()), || init());
            Ok(Verbs { library: Library::from_library(handle)?, query_gid, keeps_pages_across_fork })
        })
    };
    loaded.map_err(|cause| {
        Error::Device(format!("libibverbs cannot be loaded ({cause}); install rdma-core and its providers"))
    })
});

/// An object of the library, and how to destroy it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Verbs that return a pointer set `errno`.
    fn new(made: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        NonNull::new(made).map(|made| Self(made, destroy)).ok_or_else(io::Error::last_os_error)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and whatever was made from it is gone.
        if let Err(cause) = status(unsafe { self.1(self.get()) }) {
            tracing::warn!("cannot destroy {}: {cause}", std::any::type_name::<T>());
        }
    }
}

/// Most verbs return the error number. A few return -1 and set `errno`.
fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Opens every device that will open.
pub(crate) fn open_all() -> Result<Vec<Arc<dyn Hca>>> {
    let (verbs, mut count) = (VERBS.as_ref().map_err(Error::clone)?, 0);
    // SAFETY: the list has `count` devices, and an open device outlives it. It is null, and not
    // empty, on a kernel with no RDMA.
    let opened: Vec<_> = unsafe {
        let list = verbs.library.ibv_get_device_list(&mut count);
        if list.is_null() {
            Vec::new()
        } else {
            let opened = (0..count as usize).map(|i| Context::open(verbs, *list.add(i))).collect();
            verbs.library.ibv_free_device_list(list);
            opened
        }
    };
    match opened.first() {
        None => refuse!(Device, "this host has no RDMA device; load the adapter's driver, or set up soft-RoCE"),
        Some(Err(cause)) if opened.iter().all(io::Result::is_err) => {
            refuse!(Device, "no RDMA device can be opened ({cause}); check the permissions of /dev/infiniband")
        }
        _ => Ok(opened.into_iter().flatten().map(|context| Arc::new(context) as Arc<dyn Hca>).collect()),
    }
}

struct Context {
    domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
    verbs: &'static Verbs,
    device: Device,
    mailboxes: Mailboxes,
}

impl Context {
    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(verbs: &'static Verbs, device: *mut ibv_device) -> io::Result<Self> {
        let (library, mut limits) = (&verbs.library, ibv_device_attr::default());
        // SAFETY: each call gets a live object and room for its answer.
        let (name, transport, context, domain) = unsafe {
            let name = CStr::from_ptr(library.ibv_get_device_name(device)).to_string_lossy().into_owned();
            let context = Owned::new(library.ibv_open_device(device), library.ibv_close_device)?;
            fcntl(BorrowedFd::borrow_raw((*context.get()).async_fd), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            status(library.ibv_query_device(context.get(), &mut limits))?;
            let domain = Owned::new(library.ibv_alloc_pd(context.get()), library.ibv_dealloc_pd)?;
            (name, (*device).transport_type, context, domain)
        };
        let numa_node = std::fs::read_to_string(format!("/sys/class/infiniband/{name}/device/numa_node"));
        let device = Device::new(name, numa_node.ok().and_then(|text| text.trim().parse().ok()), transport, &limits);
        let mut opened = Self { domain, context, verbs, device, mailboxes: Mailboxes::default() };
        for number in 1..=limits.phys_port_cnt {
            let state = opened.query(number)?;
            let pkeys = (0..state.pkey_tbl_len).map(|index| opened.pkey(number, index)).collect();
            let site_class = host::site_class("/sys/class/infiniband".as_ref(), &opened.device.name, number);
            opened.device.ports.push(Port { site_class, ..Port::new(number, &state, &opened.gids(number), pkeys) });
        }
        Ok(opened)
    }

    fn pkey(&self, port: u8, index: u16) -> u16 {
        let mut pkey = 0;
        // SAFETY: it writes one key, or leaves it 0, which is no partition.
        unsafe { self.verbs.library.ibv_query_pkey(self.context.get(), port, index.into(), &mut pkey) };
        u16::from_be(pkey)
    }
}

impl Hca for Context {
    fn device(&self) -> &Device {
        &self.device
    }

    fn query(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut state = ibv_port_attr::default();
        // SAFETY: the exported function fills in a leading part of the zeroed structure.
        status(unsafe { self.verbs.library.ibv_query_port(self.context.get(), port, (&raw mut state).cast()) })?;
        Ok(state)
    }

    fn gids(&self, port: u8) -> Vec<Gid> {
        let entry = |index: u8| {
            let (context, mut entry) = (self.context.get(), ibv_gid_entry::default());
            // SAFETY: each fills in the entry, and any bytes are a GID.
            let (code, raw) = unsafe {
                let code = match self.verbs.query_gid {
                    Some(query) => query(context, port.into(), index.into(), &mut entry, 0, size_of::<ibv_gid_entry>()),
                    None => self.verbs.library.ibv_query_gid(context, port, index.into(), &mut entry.gid),
                };
                (code, entry.gid.raw)
            };
            (code == 0 && raw != [0; 16]).then(|| Gid {
                index,
                address: raw.into(),
                roce_v2: entry.gid_type == IBV_GID_TYPE_ROCE_V2,
            })
        };
        (0..=u8::MAX).take(self.query(port).map_or(0, |state| state.gid_tbl_len as usize)).filter_map(entry).collect()
    }

    fn ipoib(&self, port: u8) -> Vec<(u16, Ipv4Addr)> {
        self.gids(port).first().map_or(Vec::new(), |gid| host::ipoib(gid.address))
    }

    fn locked_limit(&self) -> Option<usize> {
        host::locked_limit()
    }

    fn keeps_pages_across_fork(&self) -> bool {
        self.verbs.keeps_pages_across_fork
    }

    fn register(
        self: Arc<Self>,
        addresses: Range<usize>,
        access: ibv_access_flags,
    ) -> io::Result<Arc<dyn Registration>> {
        let (library, start) = (&self.verbs.library, std::ptr::with_exposed_provenance_mut(addresses.start));
        // SAFETY: registering only pins the pages, and fails if they are not mapped.
        let made = unsafe { library.ibv_reg_mr(self.domain.get(), start, addresses.len(), access as c_int) };
        Ok(Arc::new(MemoryRegion { region: Owned::new(made, library.ibv_dereg_mr)?, _context: self }))
    }

    fn join(
        self: Arc<Self>,
        choice: &Choice,
        group: Group,
        depth: usize,
        settings: &Settings,
    ) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(datagrams::GroupPair::join(self, choice, group, depth, settings)?))
    }

    fn create_queues(self: Arc<Self>, completions: usize, receives: usize) -> io::Result<Arc<dyn Queues>> {
        let library = &self.verbs.library;
        let mut shape = ibv_srq_init_attr::default();
        (shape.attr.max_wr, shape.attr.max_sge) = (receives as u32, 1);
        // SAFETY: the context and domain are live, and the context's table does not change.
        unsafe {
            let channel =
                Owned::new(library.ibv_create_comp_channel(self.context.get()), library.ibv_destroy_comp_channel)?;
            fcntl(BorrowedFd::borrow_raw((*channel.get()).fd), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            let made = library.ibv_create_cq(self.context.get(), completions as c_int, null_mut(), channel.get(), 0);
            let completions = Owned::new(made, library.ibv_destroy_cq)?;
            let receives = Owned::new(library.ibv_create_srq(self.domain.get(), &mut shape), library.ibv_destroy_srq)?;
            let (ops, mailbox) = ((*self.context.get()).ops, self.mailboxes.open(&completions, &receives));
            Ok(Arc::new(SharedQueues { receives, completions, channel, mailbox, ops, context: self }))
        }
    }
}

struct MemoryRegion {
    region: Owned<ibv_mr>,
    _context: Arc<Context>,
}

impl Registration for MemoryRegion {
    fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).lkey }
    }

    fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).rkey }
    }
}

struct SharedQueues {
    receives: Owned<ibv_srq>,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    mailbox: Arc<Mailbox>,
    /// The verbs of the data path are not exported. They are reached through this table.
    ops: ibv_context_ops,
    context: Arc<Context>,
}

fn provided<F>(verb: Option<F>) -> io::Result<F> {
    verb.ok_or_else(|| io::ErrorKind::Unsupported.into())
}

fn poll(ops: &ibv_context_ops, queue: &Owned<ibv_cq>, completions: &mut [ibv_wc]) -> io::Result<usize> {
    // SAFETY: it writes no more completions than there is room for.
    let got = unsafe { provided(ops.poll_cq)?(queue.get(), completions.len() as c_int, completions.as_mut_ptr()) };
    usize::try_from(got).map_err(|_| io::Error::other("the completion queue has failed"))
}

impl Queues for SharedQueues {
    fn create_pair(self: Arc<Self>, capacity: &mut ibv_qp_cap) -> io::Result<Box<dyn QueuePair>> {
        let (library, completions) = (&self.context.verbs.library, self.completions.get());
        let mut shape = ibv_qp_init_attr {
            send_cq: completions,
            recv_cq: completions,
            srq: self.receives.get(),
            cap: *capacity,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queues are live.
        let pair = Owned::new(
            unsafe { library.ibv_create_qp(self.context.domain.get(), &mut shape) },
            library.ibv_destroy_qp,
        )?;
        *capacity = shape.cap;
        Ok(Box::new(Pair { pair, queues: self }))
    }

    unsafe fn post_receives(&self, receives: &mut [(u64, ibv_sge)]) -> io::Result<()> {
        let request =
            |(id, entry): &mut (u64, _)| ibv_recv_wr { wr_id: *id, next: null_mut(), sg_list: entry, num_sge: 1 };
        let mut chain: SmallVec<[_; BATCH]> = receives.iter_mut().map(request).collect();
        let (count, first) = (chain.len(), chain.as_mut_ptr());
        // SAFETY: each link stays within the chain, which is read only during the call. The caller vouches for the memory.
        unsafe {
            (1..count).for_each(|i| (*first.add(i - 1)).next = first.add(i));
            status(provided(self.ops.post_srq_recv)?(self.receives.get(), first, &mut null_mut()))
        }
    }

    fn poll(&self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        poll(&self.ops, &self.completions, completions)
    }

    fn arm(&self) -> Option<BorrowedFd<'_>> {
        let (library, channel, queue) = (&self.context.verbs.library, self.channel.get(), self.completions.get());
        // SAFETY: both are live, and the channel never blocks. Destroying the queue would wait for an event that was
        // fetched and not acknowledged.
        unsafe {
            while library.ibv_get_cq_event(channel, &mut null_mut(), &mut null_mut()) == 0 {
                library.ibv_ack_cq_events(queue, 1);
            }
            (self.ops.req_notify_cq?(queue, 0) == 0).then(|| BorrowedFd::borrow_raw((*channel).fd))
        }
    }

    fn alarms(&self) -> Vec<Alarm> {
        self.context.fetch_alarms();
        self.mailbox.take()
    }
}

struct Pair {
    pair: Owned<ibv_qp>,
    queues: Arc<SharedQueues>,
}

impl QueuePair for Pair {
    fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.get()).qp_num }
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        // SAFETY: the pair is live, and the attributes hold no pointer.
        status(unsafe {
            self.queues.context.verbs.library.ibv_modify_qp(self.pair.get(), &mut attributes, mask as c_int)
        })
    }

    unsafe fn post_send(&mut self, first: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller vouches for the chain.
        status(unsafe { provided(self.queues.ops.post_send)?(self.pair.get(), first, &mut null_mut()) })
    }
}

/// Words for the status of a completion.
pub(super) fn describe(status: ibv_wc_status) -> String {
    match &*VERBS {
        // SAFETY: it returns a static string for any status.
        Ok(verbs) => unsafe { CStr::from_ptr(verbs.library.ibv_wc_status_str(status)) }.to_string_lossy().into_owned(),
        Err(_) => format!("completion status {status}"),
    }
}
