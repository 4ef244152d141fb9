//! The MPI underneath: its constants, and the functions of it that this library calls.

pub mod gpu;
pub mod guarded;
pub mod handler;
pub mod inside;
pub mod loaded;
pub mod narrow;
pub mod neighbourhood;
pub mod own;
pub mod place;
pub mod progress;
pub mod recent;
pub mod status;
pub mod tick;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustc_hash::FxHashMap;

use crate::say::say;

/// A pointer in Open MPI and in the standard ABI, and an `int` in MPICH. Either is passed in a whole register.
pub type Handle = usize;
pub type Pointer = *mut c_void;
pub type CopyAttribute = extern "C" fn(Handle, c_int, Pointer, Pointer, Pointer, &mut c_int) -> c_int;
pub type DeleteAttribute = unsafe extern "C" fn(Handle, c_int, Pointer, Pointer) -> c_int;
pub type GetName = unsafe extern "C-unwind" fn(Handle, *mut u8, &mut c_int) -> c_int;
type Callback = extern "C" fn() -> c_int;
type Constants = FxHashMap<String, isize>;

unsafe extern "C" {
    pub safe static zcoll_host_is_open_mpi: c_int;
    safe static zcoll_host_has_standard_abi: c_int;
    safe static zcoll_host_handle_size: c_int;
    pub safe static zcoll_host_status_size: c_int;
    pub safe static zcoll_host_status_error: c_int;
    pub safe static zcoll_host_status_source: c_int;
    pub safe static zcoll_host_status_tag: c_int;
    fn zcoll_host_constants(take: unsafe extern "C" fn(&mut Constants, *const c_char, isize), table: Pointer);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zcoll_host_object(name: *const c_char) -> Pointer {
    // SAFETY: host.c gives a string.
    loaded::object(unsafe { CStr::from_ptr(name) }).unwrap_or_default()
}

/// Clears the part of a register that an `int` handle leaves undefined.
#[inline]
pub fn clean(handle: Handle) -> Handle {
    if zcoll_host_handle_size == 4 { handle as u32 as Handle } else { handle }
}

/// Entry `index` of an array of handles.
#[inline]
pub unsafe fn handle_at(array: *const c_void, index: usize) -> Handle {
    // SAFETY: the caller vouches for the array.
    unsafe {
        if zcoll_host_handle_size == 4 {
            *array.cast::<u32>().add(index) as Handle
        } else {
            *array.cast::<Handle>().add(index)
        }
    }
}

#[inline]
pub unsafe fn set_handle_at(array: Pointer, index: usize, handle: Handle) {
    // SAFETY: the caller vouches for the array.
    unsafe {
        if zcoll_host_handle_size == 4 {
            *array.cast::<u32>().add(index) = handle as u32
        } else {
            *array.cast::<Handle>().add(index) = handle
        }
    }
}

/// The handle that `call` stores, if it succeeds.
pub fn make(call: impl FnOnce(Pointer) -> c_int) -> Option<Handle> {
    let mut room: Handle = 0;
    // SAFETY: the room holds a handle of either width.
    (call((&raw mut room).cast()) == 0).then(|| unsafe { handle_at((&raw const room).cast(), 0) })
}

/// Lends `call` a variable that holds a handle.
pub fn with_handle<R>(handle: Handle, call: impl FnOnce(Pointer) -> R) -> R {
    let mut room: Handle = 0;
    // SAFETY: the room holds a handle of either width.
    unsafe { set_handle_at((&raw mut room).cast(), 0, handle) };
    call((&raw mut room).cast())
}

macro_rules! functions {
    ($($name:ident($($type:ty),*);)* @large $($large:ident($($large_type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C-unwind" fn($($type),*) -> c_int,)*
            $(pub $large: Option<unsafe extern "C-unwind" fn($($large_type),*) -> c_int>,)*
        }

        impl Functions {
            #[allow(clippy::missing_transmute_annotations)]
            fn find() -> Option<Self> {
                // SAFETY: the standard gives each of these names this signature.
                unsafe {
                    Some(Self {
                        $($name: transmute(loaded::function(stringify!($name))?),)*
                        $($large: loaded::function(stringify!($large)).map(|found| transmute(found)),)*
                    })
                }
            }
        }
    };
}

functions! {
    Comm_rank(Handle, &mut c_int);
    Comm_size(Handle, &mut c_int);
    Comm_test_inter(Handle, &mut c_int);
    Comm_call_errhandler(Handle, c_int);
    Comm_create_keyval(CopyAttribute, DeleteAttribute, &mut c_int, Pointer);
    Comm_group(Handle, Pointer);
    Comm_remote_group(Handle, Pointer);
    Comm_split(Handle, c_int, c_int, Pointer);
    Comm_get_errhandler(Handle, Pointer);
    Errhandler_free(Pointer);
    Group_translate_ranks(Handle, c_int, *const c_int, Handle, *mut c_int);
    Group_union(Handle, Handle, Pointer);
    Group_size(Handle, &mut c_int);
    Group_free(Pointer);
    Comm_set_attr(Handle, c_int, Pointer);
    Type_create_keyval(CopyAttribute, DeleteAttribute, &mut c_int, Pointer);
    Type_set_attr(Handle, c_int, Pointer);
    Type_size_x(Handle, &mut i64);
    Type_get_extent_x(Handle, &mut i64, &mut i64);
    Type_get_true_extent_x(Handle, &mut i64, &mut i64);
    Type_get_envelope(Handle, &mut c_int, &mut c_int, &mut c_int, &mut c_int);
    Type_get_contents(Handle, c_int, c_int, c_int, *mut c_int, *mut i64, Pointer);
    Type_get_name(Handle, *mut u8, &mut c_int);
    Type_free(Pointer);
    Type_dup(Handle, Pointer);
    Type_commit(Pointer);
    Type_create_hindexed_block(c_int, c_int, &isize, Handle, Pointer);
    Topo_test(Handle, &mut c_int);
    Cartdim_get(Handle, &mut c_int);
    Cart_shift(Handle, c_int, c_int, &mut c_int, &mut c_int);
    Graph_neighbors_count(Handle, c_int, &mut c_int);
    Graph_neighbors(Handle, c_int, c_int, *mut c_int);
    Dist_graph_neighbors_count(Handle, &mut c_int, &mut c_int, &mut c_int);
    Dist_graph_neighbors(Handle, c_int, *mut c_int, *mut c_int, c_int, *mut c_int, *mut c_int);
    Recv_init(Pointer, c_int, Handle, c_int, c_int, Handle, Pointer);
    Request_free(Pointer);
    Request_get_status(Handle, &mut c_int, Pointer);
    Start(Pointer);
    Wait(Pointer, Pointer);
    Testany(c_int, Pointer, *mut c_int, *mut c_int, Pointer);
    Testsome(c_int, Pointer, *mut c_int, *mut c_int, Pointer);
    Op_commutative(Handle, &mut c_int);
    Reduce_local(*const c_void, Pointer, c_int, Handle, Handle);
    Pack(*const c_void, c_int, Handle, Pointer, c_int, &mut c_int, Handle);
    Unpack(*const c_void, c_int, &mut c_int, Pointer, c_int, Handle, Handle);
    Grequest_start(Callback, Callback, Callback, Pointer, Pointer);
    Grequest_complete(Handle);
    Test(Pointer, &mut c_int, Pointer);
    Allgather(*const c_void, c_int, Handle, Pointer, c_int, Handle, Handle);
    Iallreduce(*const c_void, Pointer, c_int, Handle, Handle, Handle, Pointer);
    Abort(Handle, c_int);
    Query_thread(&mut c_int);
    Comm_get_attr(Handle, c_int, &mut *const c_int, &mut c_int);
    Comm_get_name(Handle, *mut u8, &mut c_int);
    Comm_dup(Handle, Pointer);
    Comm_free(Pointer);
    Comm_set_errhandler(Handle, Handle);
    Send(*const c_void, c_int, Handle, c_int, c_int, Handle);
    Sendrecv(*const c_void, c_int, Handle, c_int, c_int, Pointer, c_int, Handle, c_int, c_int, Handle, Pointer);
    Gather(*const c_void, c_int, Handle, Pointer, c_int, Handle, c_int, Handle);
    Gatherv(*const c_void, c_int, Handle, Pointer, *const c_int, *const c_int, Handle, c_int, Handle);
    Isend(*const c_void, c_int, Handle, c_int, c_int, Handle, Pointer);
    Mprobe(c_int, c_int, Handle, Pointer, Pointer);
    Mrecv(Pointer, c_int, Handle, Pointer, Pointer);
    Status_set_elements_x(Pointer, Handle, i64);
    Status_set_cancelled(Pointer, c_int);
    @large
    Type_get_envelope_c(Handle, &mut i64, &mut i64, &mut i64, &mut i64, &mut c_int);
    Type_get_contents_c(Handle, i64, i64, i64, i64, *mut c_int, *mut i64, *mut i64, Pointer);
}

pub struct Host {
    pub mpi: Functions,
    constants: Constants,
    pub in_place: usize,
    pub comm_null: Handle,
    pub comm_self: Handle,
    pub comm_world: Handle,
    pub type_null: Handle,
    pub request_null: Handle,
    pub no_status: usize,
    pub no_statuses: usize,
    pub byte: Handle,
    /// `MPI_PROC_NULL`.
    pub nobody: c_int,
    pub any_source: c_int,
    pub any_tag: c_int,
    pub undefined: c_int,
    /// Whether several threads may be in calls at once.
    pub is_threaded: bool,
}

static HOST: OnceLock<Option<Host>> = OnceLock::new();
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Whether the MPI in this process is of the family whose header was compiled in. If not, it says so.
fn is_the_one_built_for() -> bool {
    let mut version = [0u8; 1 << 14];
    if let Some(function) = loaded::function("Get_library_version") {
        // SAFETY: this is its signature, and no MPI's text is as long as the room.
        unsafe {
            transmute::<Pointer, extern "C" fn(*mut u8, &mut c_int) -> c_int>(function)(version.as_mut_ptr(), &mut 0)
        };
    }
    let version = String::from_utf8_lossy(&version);
    let has_standard_abi = zcoll::libraries::find(&["libmpi_abi.so"]).is_some();
    let (family, fits) = match (zcoll_host_has_standard_abi, zcoll_host_is_open_mpi) {
        (1, _) => ("the standard ABI", has_standard_abi),
        (_, 1) => ("Open MPI", !has_standard_abi && loaded::object(c"ompi_mpi_comm_world").is_some()),
        _ => ("MPICH", !has_standard_abi && ["MPICH", "Intel(R) MPI"].iter().any(|name| version.contains(name))),
    };
    if !fits {
        let found = version.split(['\n', ',', '\0']).next().unwrap_or_default();
        say(format_args!(
            "this library was built for {family}, but the program runs on another MPI ({found}), so it does nothing; \
             build it again with that MPI's mpicc"
        ));
    }
    fits
}

/// The value that `call` stores, if it succeeds.
#[inline]
pub fn ask<T: Default>(call: impl FnOnce(&mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == 0).then_some(value)
}

pub extern "C" fn copy_nothing(
    _: Handle,
    _: c_int,
    _: Pointer,
    _: Pointer,
    _: Pointer,
    is_copied: &mut c_int,
) -> c_int {
    *is_copied = 0;
    0
}

impl Host {
    /// `None` under the wrong MPI, and outside the time from `MPI_Init` to `MPI_Finalize`.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        IS_RUNNING.load(Acquire).then(Self::found)?
    }

    /// The same, after that time too.
    #[inline]
    pub fn found() -> Option<&'static Self> {
        HOST.get()?.as_ref()
    }

    /// Returns it, the first time.
    pub fn start() -> Option<&'static Self> {
        HOST.get_or_init(Self::find).as_ref().filter(|_| !IS_RUNNING.swap(true, Release))
    }

    pub fn stop(&self) {
        IS_RUNNING.store(false, Release);
    }

    fn find() -> Option<Self> {
        unsafe extern "C" fn take(table: &mut Constants, name: *const c_char, value: isize) {
            // SAFETY: host.c gives a string.
            table.insert(unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned(), value);
        }
        let (mpi, mut constants) = (is_the_one_built_for().then(Functions::find)??, Constants::default());
        // SAFETY: it only hands the table to `take`.
        unsafe { zcoll_host_constants(take, (&raw mut constants).cast()) };
        let [comm_null, comm_self, comm_world, type_null, request_null, byte] =
            ["COMM_NULL", "COMM_SELF", "COMM_WORLD", "DATATYPE_NULL", "REQUEST_NULL", "BYTE"]
                .map(|name| clean(constants[name] as Handle));
        let [in_place, no_status, no_statuses] =
            ["IN_PLACE", "STATUS_IGNORE", "STATUSES_IGNORE"].map(|name| constants[name] as usize);
        let [nobody, any_source, any_tag, undefined] =
            ["PROC_NULL", "ANY_SOURCE", "ANY_TAG", "UNDEFINED"].map(|name| constants[name] as c_int);
        // SAFETY: the host is running.
        let level = ask(|level| unsafe { (mpi.Query_thread)(level) });
        Some(Self {
            is_threaded: level == Some(constants["THREAD_MULTIPLE"] as c_int),
            mpi,
            constants,
            in_place,
            comm_null,
            comm_self,
            comm_world,
            type_null,
            request_null,
            no_status,
            no_statuses,
            byte,
            nobody,
            any_source,
            any_tag,
            undefined,
        })
    }

    /// The constant `MPI_name`, which every MPI has.
    pub fn constant(&self, name: &str) -> isize {
        self.constants[name]
    }

    /// The handle `MPI_name`, or 0 if this MPI lacks it.
    pub fn handle(&self, name: &str) -> Handle {
        self.constants.get(name).map_or(0, |&value| clean(value as Handle))
    }

    /// The name of a communicator or a type, unless it has none.
    pub unsafe fn name_of(&self, query: GetName, handle: Handle) -> Option<String> {
        let mut name = [0; 1024];
        // SAFETY: the handle is valid, and no MPI's names are as long as the room.
        let len = ask(|len| unsafe { query(handle, name.as_mut_ptr(), len) }).filter(|&len| len > 0)?;
        Some(String::from_utf8_lossy(&name[..len as usize]).into())
    }

    /// Calls a communicator's error handler with `MPI_ERR_OTHER`, and returns that.
    pub fn raise(&self, comm: Handle) -> c_int {
        self.raise_code(comm, self.constant("ERR_OTHER") as c_int)
    }

    pub fn raise_code(&self, comm: Handle, code: c_int) -> c_int {
        // SAFETY: the communicator is one on which a call has just been made.
        unsafe { (self.mpi.Comm_call_errhandler)(comm, code) };
        code
    }
}
