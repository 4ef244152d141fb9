//! The functions of `libcuda` that zcoll calls, all of which CUDA 12.0 has.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::error::{Error, Result};

/// The driver's handles are pointers that only it follows, and a GPU's addresses are integers.
pub(crate) type Context = usize;
pub(crate) type Stream = usize;
pub(crate) type Event = usize;
pub(crate) type Handle = usize;
pub(crate) type Address = usize;

/// A `CUresult`.
#[must_use]
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    const NOT_READY: Self = Self(600);

    /// `action` completes the sentence "CUDA cannot ...".
    #[inline]
    pub fn or_cannot(self, action: &str) -> Result<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self.error(action)) }
    }

    /// Whether the stream or the event that was asked about has finished.
    pub fn is_ready(self) -> Result<bool> {
        if self == Self::NOT_READY { Ok(false) } else { self.or_cannot("finish a copy").map(|()| true) }
    }

    #[cold]
    fn error(self, action: &str) -> Error {
        let mut words = std::ptr::null();
        // SAFETY: the driver stores null, or a string that it keeps.
        let cause = unsafe {
            super::driver().map(|driver| (driver.cuGetErrorString)(self, &mut words));
            if words.is_null() { c"an unknown error" } else { CStr::from_ptr(words) }
        };
        Error::Device(format!(
            "CUDA cannot {action}: {} (error {}); if an earlier kernel has failed, compute-sanitizer will name it",
            cause.to_string_lossy(),
            self.0
        ))
    }
}

/// A `CUmemLocation`.
#[repr(C)]
pub(crate) struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Rows {
    corner: [usize; 2],
    kind: c_uint,
    on_host: usize,
    address: Address,
    array: Handle,
    pitch: usize,
}

impl Rows {
    pub fn new(address: Address, pitch: usize) -> Self {
        const UNIFIED: c_uint = 4;
        Self { corner: [0; 2], kind: UNIFIED, on_host: 0, address, array: 0, pitch }
    }
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct RowCopy {
    pub from: Rows,
    pub to: Rows,
    pub width: usize,
    pub height: usize,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command starts the driver"))]
        pub(crate) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Driver {
            /// The functions of a library that is loaded already, if it has them all. Opening the driver by its name
            /// could find the stub that the CUDA toolkit has for linking.
            pub(super) fn open(path: &CStr) -> Option<Self> {
                // SAFETY: no new code is loaded, and these are the functions' types in `cuda.h`.
                unsafe {
                    let library = Library::open(Some(OsStr::from_bytes(path.to_bytes())), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
                    let driver = Self { $($name: *library.get(stringify!($name).as_bytes()).ok()?,)* };
                    std::mem::forget(library);
                    Some(driver)
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(Status, &mut *const c_char);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Address);
    cuMemRetainAllocationHandle(&mut Handle, Address);
    cuMemRelease(Handle);
    cuMemGetAccess(&mut u64, &Location, Address);
    cuMemPoolGetAccess(&mut c_int, Handle, &Location);
    cuCtxGetCurrent(&mut Context);
    cuCtxGetDevice(&mut c_int);
    cuCtxGetId(Context, &mut u64);
    cuCtxPushCurrent_v2(Context);
    cuCtxPopCurrent_v2(&mut Context);
    cuCtxGetStreamPriorityRange(&mut c_int, &mut c_int);
    cuDevicePrimaryCtxGetState(c_int, &mut c_uint, &mut c_int);
    cuDevicePrimaryCtxRetain(&mut Context, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuModuleLoadData(&mut Handle, *const c_char);
    cuModuleGetFunction(&mut Handle, Handle, *const c_char);
    cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Stream, *const *const c_void, *const *const c_void);
    cuStreamCreateWithPriority(&mut Stream, c_uint, c_int);
    cuStreamWaitEvent(Stream, Event, c_uint);
    cuStreamQuery(Stream);
    cuStreamSynchronize(Stream);
    cuEventCreate(&mut Event, c_uint);
    cuEventRecord(Event, Stream);
    cuEventQuery(Event);
    cuMemAlloc_v2(&mut Address, usize);
    cuMemFree_v2(Address);
    cuMemHostRegister_v2(*mut u8, usize, c_uint);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer_v2(&mut Address, *mut u8, c_uint);
    cuMemcpyAsync(Address, Address, usize, Stream);
    cuMemcpy2DAsync_v2(&RowCopy, Stream);
}
