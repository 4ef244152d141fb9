//! Telling where memory lies, and what is refused.

use super::*;

/// Memory is mapped in multiples of this.
const LEN: usize = 2 << 20;

/// Maps memory that lies on the GPU, or on the host's first NUMA node, so that the GPU alone has access to it.
unsafe fn mapped(is_on_host: bool) -> usize {
    let (mut address, mut handle) = (0usize, 0usize);
    let (mut properties, mut access) = ([1u32, 0, if is_on_host { 3 } else { 1 }, 0, 0, 0, 0, 0], [1u32, 0, 3]);
    // SAFETY: the two arrays are a `CUmemAllocationProp` and a `CUmemAccessDesc`.
    unsafe {
        cuda("cuMemAddressReserve", [address_of(&mut address), LEN]);
        cuda("cuMemCreate", [address_of(&mut handle), LEN, address_of(&mut properties)]);
        cuda("cuMemMap", [address, LEN, 0, handle]);
        cuda("cuMemSetAccess", [address, LEN, address_of(&mut access), 1]);
    }
    address
}

unsafe fn allocated(function: &str, last_argument: usize) -> usize {
    let mut address = 0usize;
    // SAFETY: the caller names a function with these arguments.
    unsafe {
        cuda(function, [address_of(&mut address), LEN, last_argument]);
        cuda("cuStreamSynchronize", [0]);
    }
    address
}

#[test]
fn every_kind_of_memory_is_told_rightly_with_a_context_and_without() {
    let (odd, mut pinned) = (layout("vector(1000,1,2,f64)"), Buffer::<u8>::zeroed(LEN).unwrap());
    let pinned = address_of(&mut *pinned);
    // SAFETY: each function gets its own arguments.
    let on_gpu = in_context(|| unsafe {
        cuda("cuMemHostRegister_v2", [pinned, LEN, 3]);
        [
            allocated("cuMemAlloc_v2", 0),
            allocated("cuMemAllocAsync", 0),
            allocated("cuMemAllocManaged", 1),
            mapped(false),
            mapped(true),
        ]
    });
    let try_each = |first: f64| {
        for (kind, address) in on_gpu.into_iter().chain([pinned]).enumerate() {
            let (values, mut got) = (Vec::from_iter((0..1000).map(|it| first + it as f64)), vec![0.0; 1000]);
            // SAFETY: the layout is shorter than any of the allocations.
            let mut view = unsafe { odd.view_raw_mut(pointer(address), 1) }.unwrap();
            assert_eq!(view.message.region.is_on_gpu(), address != pinned, "{kind}");
            copy(&values, &mut view).and_then(|()| reduce(&values, &mut view, Op::Sum)).unwrap();
            copy(&view, &mut got).unwrap();
            assert!(got.iter().zip(&values).all(|(got, value)| *got == 2.0 * value), "{kind}");
        }
    };
    in_context(|| try_each(1.0));
    try_each(2.0);
    let mut current = 1usize;
    // SAFETY: it stores a handle.
    unsafe { cuda("cuCtxGetCurrent", [address_of(&mut current)]) };
    assert_eq!(current, 0);
    // SAFETY: the buffer was registered above.
    in_context(|| unsafe { cuda("cuMemHostUnregister", [pinned]) });
}

#[test]
fn a_buffer_that_is_only_partly_on_a_gpu_is_refused() {
    let (memory, mut on_host, double) = (upload(&[0.0f64; 4]), [0.0f64; 2], Datatype::of::<f64>());
    let places = [memory.origin().addr(), address_of(&mut on_host), memory.origin().addr() + 24].map(|it| it as isize);
    let parts = Parts::new(&[double.clone(), double.clone(), double], &[1, 2, 1], &places).unwrap();
    // SAFETY: each part lies within its memory.
    let error = unsafe { parts.view_raw(std::ptr::null()) }.unwrap_err();
    assert!(error.is_refusal() && error.to_string().contains("partly on a GPU"), "{error}");
}

#[test]
fn a_window_refuses_a_gpus_memory_and_takes_managed_memory() {
    let (memory, double) = (upload(&[1.0f64]), Datatype::of::<f64>());
    // SAFETY: the function gets its own arguments.
    let managed = in_context(|| unsafe { allocated("cuMemAllocManaged", 1) });
    Setup::shm().run(1, |mut comm| {
        let mut window = comm.window(Buffer::from_slice(&[5.0f64]).unwrap()).unwrap();
        let error = window.put(&view_of(&double, &memory), Target::new(0, 0)).unwrap_err();
        assert!(
            error.is_refusal() && error.to_string().contains("a window cannot take a buffer in a GPU's"),
            "{error}"
        );
        assert!(ReduceConvertor::new(view_of(&double, &memory), Op::Sum).is_err());
        // SAFETY: the CPU can reach managed memory.
        unsafe {
            window.get(double.view_raw_mut(pointer(managed), 1).unwrap(), Target::new(0, 0)).unwrap();
            assert_eq!(*pointer(managed).cast::<f64>(), 5.0);
        }
    });
}
