//! Zero-copy collectives on strided, indexed and struct-shaped buffers, over RDMA and shared memory.
//!
//! The calls are MPI's, and a buffer can be a slice, an `ndarray` view or any derived datatype.
//!
//! ```
//! use zcoll::{Comm, Datatype, Op, Order};
//!
//! let mut world = Comm::world()?; // from the launcher; started alone, a job of one
//! let mut residual = [0.25f64];
//! world.allreduce(&mut residual, Op::Sum)?; // a slice is the contiguous layout
//!
//! let n = 16;
//! let mut grid = vec![1.0f64; n * n * n];
//! let face = Datatype::of::<f64>().subarray(&[n, n, n], &[n, n, 1], &[0, 0, 0], Order::C)?;
//! world.allreduce(face.view_mut(&mut grid)?, Op::Max)?; // bounds are checked here, once
//! world.bcast(face.view_mut(&mut grid)?, 0)?;
//! # Ok::<(), zcoll::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | run collectives and send messages | [`Comm`] |
//! | overlap them with computation | [`scope`], [`Request`] |
//! | describe a buffer | [`Datatype`], [`Parts`], [`Element`](trait@Element), or any `ndarray` array with that feature |
//! | find neighbours and exchange halos | [`Grid`], [`Halo`], [`Neighbours`] |
//! | choose settings in code | [`Settings`], [`Comm::world_with`] |
//! | allocate memory that is always zero-copy | [`Buffer`] |
//! | use buffers on a GPU | [`Datatype::view_raw`], [`View::after_stream`] |
//! | read and write other ranks' memory | [`Window`] |
//! | pack, unpack and reduce locally | [`SendConvertor`], [`RecvConvertor`], [`ReduceConvertor`], [`copy`], [`reduce`] |
//! | post on your own queue pair | [`Flattener`] |
//!
//! # Words used in this reference
//!
//! | Word | Meaning |
//! |---|---|
//! | layout | A [`Datatype`]: which bytes of a buffer hold the data |
//! | primitive | A basic type, such as `f64` |
//! | packed stream | A layout's data in order, with no gaps. That is what a message is, so ranks may use different layouts |
//! | run | A stretch of the data that is contiguous in memory |
//! | zero-copy | Sent straight from the program's memory, as long runs are |
//! | staged | Copied through zcoll's own buffers on the way, as short runs are |
//! | shared heap | The memory of [`Buffer`]s, which the other ranks of a node can map |
//! | job | All the ranks that were started together |
//! | collective | Every rank of the communicator has to make the call, in the same order |
//! | refused | Rejected before anything is sent. The communicator is still usable |
//! | provider | UCC or multicast, which runs a collective in the network |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("zcoll runs on 64-bit Linux");

#[cfg(test)]
mod allocations;
mod bootstrap;
mod collective;
mod comm;
mod convertor;
mod counters;
// For the preloaded library alone, like `libraries`, and no promise to programs.
#[doc(hidden)]
pub mod cuda;
mod datatype;
mod descriptors;
mod engine;
mod error;
mod fork;
mod gpu;
mod grid;
mod isa;
mod layout;
#[doc(hidden)]
pub mod libraries;
mod memory;
mod offload;
mod op;
mod os;
mod p2p;
mod settings;
mod sge;
// For the command alone, and no promise to programs.
#[doc(hidden)]
pub mod status;
mod transport;
mod version;
mod window;

pub use bytemuck::Pod;
pub use half::{bf16, f16};
pub use num_complex::Complex;
/// ```
/// #[derive(Clone, Copy, zcoll::Element)]
/// struct Tagged<T>(T, u8);
///
/// zcoll::Comm::world()?.bcast(&mut [Tagged(0.5f64, 1); 10], 0)?;
/// assert_eq!([zcoll::Datatype::of::<Tagged<f64>>(), zcoll::Datatype::of::<Tagged<u16>>()].map(|each| each.size()), [9, 3]);
/// # Ok::<(), zcoll::Error>(())
/// ```
///
/// ```compile_fail
/// #[derive(Clone, Copy, zcoll::Element)]
/// enum Phase { Solid, Liquid }
/// ```
pub use zcoll_derive::Element;

pub use crate::bootstrap::launched;
// For the command alone, and no promise to programs.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use crate::collective::simulator::forecast::{ClusterShape, Forecast, StageShown};
pub use crate::comm::{
    Call, Comm, Job, NeighbourRanks, Neighbours, Request, Scope, Started, Status, Storage, Waitable, scope, wait_all,
    wait_any,
};
#[doc(hidden)]
pub use crate::comm::{Mailbox, Observer, Repeated};
pub use crate::convertor::local::{copy, reduce};
pub use crate::convertor::{RecvConvertor, ReduceConvertor, SendConvertor};
pub use crate::counters::Counters;
pub use crate::datatype::{
    Bool, Contents, Datatype, Distribution, Element, Located, Order, PairValue, Parts, PartsView, PartsViewMut,
    Primitive, View, ViewMut, datatype_once, field_of, struct_of,
};
pub use crate::engine::{Fabric, Idle};
#[doc(hidden)]
pub use crate::engine::{Letter, Party, Probed, Search, Sought, Wanted};
pub use crate::error::{Error, ErrorKind, Result};
#[cfg(any(test, feature = "cli"))]
#[doc(hidden)]
pub use crate::gpu::memory::GpuMemory;
pub use crate::grid::{Grid, Halo};
pub use crate::isa::kernels;
pub use crate::layout::{Cursor, Layout, Run};
pub use crate::memory::Buffer;
pub use crate::offload::{ProviderInfo, providers};
pub use crate::op::{Op, UserOp};
#[doc(hidden)]
pub use crate::p2p::{Ticket, WaitCount};
#[cfg(feature = "log")]
#[doc(hidden)]
pub use crate::settings::log_to_stderr;
pub use crate::settings::{Family, Offloading, Setting, Settings, Transport};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use crate::settings::{rate as parse_rate, short_time as parse_short_time};
pub use crate::sge::{Flattener, Path, Sge};
pub use crate::transport::verbs::{Device, Gid, Port, devices};
pub use crate::version::VERSION;
pub use crate::window::{Lock, Target, Window};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/layouts.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/rsmpi.md")]
#[doc = include_str!("../docs/windows.md")]
struct Manual;
