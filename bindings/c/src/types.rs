//! Datatypes, and the parts of the `v` and `w` collectives.

use std::ffi::{CStr, c_char, c_void};

use zcoll::{Datatype, Order, Parts, Result, View, ViewMut};

use crate::status::{array, create, destroy, given, guard, zcoll_status};

/// A datatype. It never changes, any thread may use it, and types made from it keep what they need of it.
pub struct zcoll_type(Datatype);

/// A layout for each rank, all in one buffer.
pub struct zcoll_parts(pub(crate) Parts);

pub fn datatype(of: Option<&zcoll_type>) -> Result<&Datatype> {
    Ok(&given(of, "a type")?.0)
}

/// A null address is an origin for absolute addresses, but the first page holds no data.
fn check_address(address: *const c_void, layout: &zcoll::Layout) -> Result<()> {
    given((!address.is_null() || layout.size() == 0 || layout.span().start >= 4096).then_some(()), "a buffer")
}

#[inline]
pub unsafe fn view<'a>(address: *const c_void, count: usize, of: Option<&zcoll_type>) -> Result<View<'a>> {
    // SAFETY: the crate's contract.
    let view = unsafe { datatype(of)?.view_raw(address, count) }?;
    check_address(address, view.layout()).map(|()| view)
}

#[inline]
pub unsafe fn view_mut<'a>(address: *mut c_void, count: usize, of: Option<&zcoll_type>) -> Result<ViewMut<'a>> {
    // SAFETY: the crate's contract.
    let view = unsafe { datatype(of)?.view_raw_mut(address, count) }?;
    check_address(address, view.layout()).map(|()| view)
}

unsafe fn datatypes(types: *const *const zcoll_type, count: usize) -> Result<Vec<Datatype>> {
    // SAFETY: the crate's contract.
    unsafe { array(types, count)?.iter().map(|each| datatype(each.as_ref()).cloned()).collect() }
}

/// Any type, from the notation: "double", "f32" or "vector(64,1,100,f64)".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_parse(text: *const c_char, out: *mut *mut zcoll_type) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            CStr::from_ptr(given(text.as_ref().map(|_| text), "the text")?).to_string_lossy().parse().map(zcoll_type)
        })
    }
}

/// `count` instances, one extent apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_contiguous(
    count: usize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.contiguous(count).map(zcoll_type)) }
}

/// `count` blocks of `len` instances, `stride` extents apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_vector(
    count: usize,
    len: usize,
    stride: isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.vector(count, len, stride).map(zcoll_type)) }
}

/// `count` blocks of `len` instances, `stride` bytes apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_hvector(
    count: usize,
    len: usize,
    stride: isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.hvector(count, len, stride).map(zcoll_type)) }
}

/// `count` blocks at displacements in extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_indexed(
    count: usize,
    lens: *const usize,
    displacements: *const isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.indexed(array(lens, count)?, array(displacements, count)?).map(zcoll_type)) }
}

/// `count` blocks at displacements in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_hindexed(
    count: usize,
    lens: *const usize,
    displacements: *const isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.hindexed(array(lens, count)?, array(displacements, count)?).map(zcoll_type)) }
}

/// `count` blocks of one length, at displacements in extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_indexed_block(
    count: usize,
    len: usize,
    displacements: *const isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.indexed_block(len, array(displacements, count)?).map(zcoll_type)) }
}

/// `count` blocks of their own types, at displacements in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_struct(
    count: usize,
    lens: *const usize,
    displacements: *const isize,
    types: *const *const zcoll_type,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            Datatype::structure(array(lens, count)?, array(displacements, count)?, &datatypes(types, count)?)
                .map(zcoll_type)
        })
    }
}

/// A box in an array whose last index varies fastest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_subarray(
    axes: usize,
    sizes: *const usize,
    subsizes: *const usize,
    starts: *const usize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            datatype(of)?
                .subarray(array(sizes, axes)?, array(subsizes, axes)?, array(starts, axes)?, Order::C)
                .map(zcoll_type)
        })
    }
}

/// The same data with other bounds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_resized(
    lb: isize,
    extent: isize,
    of: Option<&zcoll_type>,
    out: *mut *mut zcoll_type,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || datatype(of)?.resized(lb, extent).map(zcoll_type)) }
}

/// The bytes of data in one instance, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_type_size(of: Option<&zcoll_type>) -> usize {
    of.map_or(0, |of| of.0.size())
}

/// The distance from one instance to the next, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_type_extent(of: Option<&zcoll_type>) -> isize {
    of.map_or(0, |of| of.0.extent())
}

/// Frees a type, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_type_free(of: *mut zcoll_type) {
    // SAFETY: the crate's contract.
    unsafe { destroy(of) }
}

/// Part i of `count` is `counts[i]` instances of `types[i]` at byte `displacements[i]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_parts_new(
    count: usize,
    types: *const *const zcoll_type,
    counts: *const usize,
    displacements: *const isize,
    out: *mut *mut zcoll_parts,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            Parts::new(&datatypes(types, count)?, array(counts, count)?, array(displacements, count)?).map(zcoll_parts)
        })
    }
}

/// Frees parts, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_parts_free(parts: *mut zcoll_parts) {
    // SAFETY: the crate's contract.
    unsafe { destroy(parts) }
}

/// The address of a stream of `len` packed bytes, if it fits its buffer.
fn stream(buffer: *mut c_void, room: usize, len: usize) -> Result<*mut u8> {
    if len > room {
        return Err(zcoll::Error::Argument(format!(
            "{len} packed bytes do not fit a buffer of {room}; give a longer one"
        )));
    }
    if len == 0 {
        Ok(std::ptr::dangling_mut())
    } else {
        given((!buffer.is_null()).then_some(buffer.cast()), "a buffer")
    }
}

/// Packs a buffer into the start of `room` bytes. Either may be on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_pack(
    typed: *const c_void,
    count: usize,
    of: Option<&zcoll_type>,
    packed: *mut c_void,
    room: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            let len = view(typed, count, of)?.len();
            datatype(of)?.convert_raw::<true>(typed.cast_mut(), count, stream(packed, room, len)?, len)
        })
    }
}

/// Unpacks a buffer from the start of `len` bytes. Either may be on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_unpack(
    packed: *const c_void,
    len: usize,
    typed: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            let wanted = view_mut(typed, count, of)?.len();
            datatype(of)?.convert_raw::<false>(typed, count, stream(packed.cast_mut(), len, wanted)?, wanted)
        })
    }
}
