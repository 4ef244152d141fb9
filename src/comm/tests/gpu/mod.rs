//! Buffers on a GPU. These run on the stand-in for the driver, or with `REAL_GPU=1` on the machine's own.

mod calls;
mod kernel;
mod places;

use std::ffi::c_void;
use std::sync::LazyLock;

use libloading::Library;

use super::*;

/// The driver, which has been started and has its primary context.
static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let path = if std::env::var_os("REAL_GPU").is_some() {
        "libcuda.so.1".into()
    } else {
        let build = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda-stand-in/build");
        assert!(std::process::Command::new(build).arg(folder.path()).status().unwrap().success());
        folder.path().join("libcuda.so.1")
    };
    // SAFETY: loading a driver runs nothing that could harm the tests.
    let library = unsafe { Library::new(path) }.unwrap();
    GpuMemory::new(&[]).unwrap();
    library
});

/// Calls a function of the driver, all of whose arguments are integers or addresses.
///
/// # Safety
/// The arguments are right for it.
#[track_caller]
unsafe fn cuda<const COUNT: usize>(name: &str, arguments: [usize; COUNT]) {
    let [a, b, c, d, e] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise, and a function ignores further arguments.
    let status = unsafe {
        DRIVER.get::<extern "C" fn(usize, usize, usize, usize, usize) -> i32>(name.as_bytes()).unwrap()(a, b, c, d, e)
    };
    assert_eq!(status, 0, "{name}");
}

fn address_of<T: ?Sized>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

/// Does some work with the primary context current, and takes it away again.
fn in_context<T>(work: impl FnOnce() -> T) -> T {
    let mut context = 0usize;
    // SAFETY: these store or take the handle.
    unsafe {
        cuda("cuDevicePrimaryCtxRetain", [address_of(&mut context), 0]);
        cuda("cuCtxPushCurrent_v2", [context]);
        let value = work();
        cuda("cuCtxPopCurrent_v2", [address_of(&mut context)]);
        value
    }
}

fn upload<T: Pod>(elements: &[T]) -> GpuMemory {
    LazyLock::force(&DRIVER);
    GpuMemory::new(bytemuck::cast_slice(elements)).unwrap()
}

fn download<T: Pod>(memory: &GpuMemory) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&memory.read().unwrap())
}

/// One instance at the start of memory that holds it.
fn view_of<'a>(datatype: &Datatype, memory: &'a GpuMemory) -> ViewMut<'a> {
    // SAFETY: the tests make their memory from their layouts.
    unsafe { datatype.view_raw_mut(memory.origin(), 1) }.unwrap()
}
