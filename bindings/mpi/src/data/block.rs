//! Some instances of one of the host's types, and their packed form.

use std::ffi::c_int;

use zcoll::{Datatype, Error, Primitive, Result};

use super::types::{self, Flavour, Type};
use crate::host::{Handle, Host, Pointer, gpu, make, own, with_handle};

/// `count` instances of a type at a byte offset. An empty block may have no type.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub of: Option<&'static Type>,
    pub count: usize,
    pub offset: isize,
}

impl Block {
    /// `None` if the arguments are not valid.
    #[inline]
    pub unsafe fn new(host: &Host, count: i64, handle: usize) -> Option<Self> {
        // SAFETY: the handle is valid if it is not null.
        Self::of(unsafe { Type::find(host, handle) }, count)
    }

    #[inline]
    pub fn of(of: Option<&'static Type>, count: i64) -> Option<Self> {
        let count = usize::try_from(count).ok()?;
        let is_valid = of.map_or(count == 0, |of| count.checked_mul(of.size).is_some());
        is_valid.then_some(Self { of, count, offset: 0 })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.of.map_or(0, |of| of.size * self.count)
    }

    #[inline]
    pub fn extent(&self) -> isize {
        self.of.map_or(0, |of| of.extent)
    }

    /// Whether the host would take its type in a send.
    #[inline(always)]
    pub unsafe fn is_committed(&self, host: &Host) -> bool {
        // SAFETY: the handle is still valid.
        self.of.is_none_or(|of| unsafe { of.is_committed(host, self.count) })
    }

    /// Whether a null buffer is `MPI_BOTTOM` for it, and not the program's mistake.
    #[cold]
    pub fn is_at_an_address(&self) -> bool {
        /// No program lies below this, so a type that starts higher is taken to have addresses.
        const LOWEST: isize = 4 << 20;
        let Some(of) = self.of.filter(|of| self.len() > 0 && of.true_lb < LOWEST) else { return true };
        // SAFETY: neither call touches memory. The second fails if the page is not mapped.
        unsafe {
            let page = self.offset.wrapping_add(of.true_lb) & -libc::sysconf(libc::_SC_PAGESIZE) as isize;
            libc::msync(std::ptr::without_provenance_mut(page as usize), 1, libc::MS_ASYNC) == 0
        }
    }

    /// The type in zcoll, if it has one.
    #[inline]
    pub unsafe fn datatype(&self, host: &Host, flavour: Flavour) -> Option<&'static Datatype> {
        static BYTE: std::sync::LazyLock<Datatype> = std::sync::LazyLock::new(|| Primitive::Byte.into());
        let Some(of) = self.of else { return Some(&BYTE) };
        // SAFETY: the handle is still valid.
        unsafe { of.imported(host, flavour, 0) }
    }

    /// Copies between the block and `packed` with our kernels, if they can do it.
    #[inline]
    pub unsafe fn convert(&self, host: &Host, base: Pointer, packed: Pointer, packs: bool) -> Option<()> {
        // SAFETY: the caller vouches for both sides.
        unsafe {
            let (datatype, origin) = (self.datatype(host, Flavour::Bytes)?, base.wrapping_byte_offset(self.offset));
            match packs {
                _ if self.len() == 0 => Some(()),
                true => datatype.convert_raw::<true>(origin, self.count, packed.cast(), self.len()).ok(),
                false => datatype.convert_raw::<false>(origin, self.count, packed.cast(), self.len()).ok(),
            }
        }
    }

    /// The same, by the host if need be.
    pub unsafe fn convert_anyhow(&self, host: &Host, base: Pointer, packed: Pointer, packs: bool) -> Result<()> {
        // SAFETY: the caller vouches for both sides.
        let is_done = !gpu::may_have_memory() && unsafe { self.convert(host, base, packed, packs) }.is_some();
        let Some(of) = self.of.filter(|_| !is_done && self.len() > 0) else { return Ok(()) };
        let most = (c_int::MAX as usize / of.size).max(1);
        for first in (0..self.count).step_by(most) {
            let count = most.min(self.count - first);
            let (typed, packed) = (
                base.wrapping_byte_offset(self.offset + first as isize * of.extent),
                packed.wrapping_byte_add(first * of.size),
            );
            // SAFETY: these are parts of the two sides.
            let code = c_int::try_from(count * of.size)
                .map(|len| unsafe { convert_on_host(host, (typed, count as c_int, of.handle), (packed, len), packs) });
            if code != Ok(Some(0)) {
                return Err(cannot_pack());
            }
        }
        Ok(())
    }

    /// Stores the start of its stream, which may end within an instance.
    pub unsafe fn unpack_start(&self, host: &Host, base: Pointer, packed: &[u8]) -> Result<()> {
        let Some(of) = self.of.filter(|_| !packed.is_empty()) else { return Ok(()) };
        let count = packed.len() / of.size;
        let (last, rest) =
            (base.wrapping_byte_offset(self.offset + count as isize * of.extent), &packed[count * of.size..]);
        // SAFETY: these are parts of the block, and unpacking only reads the stream.
        unsafe {
            Self { count, ..*self }.convert_anyhow(host, base, packed.as_ptr().cast_mut().cast(), false)?;
            if rest.is_empty() {
                Ok(())
            } else {
                own::unpack_start(host, rest, last, of.handle).ok_or_else(cannot_pack)
            }
        }
    }
}

fn cannot_pack() -> Error {
    Error::Argument("neither zcoll nor the host can pack the type; set ZCOLL_MPI=off".into())
}

unsafe fn convert_on_host(
    host: &Host,
    (typed, count, of): (Pointer, c_int, Handle),
    (packed, len): (Pointer, c_int),
    packs: bool,
) -> Option<c_int> {
    let mpi = &host.mpi;
    // SAFETY: the caller vouches for both sides.
    unsafe {
        if !typed.is_null() {
            return Some(match packs {
                true => (mpi.Pack)(typed, count, of, packed, len, &mut 0, host.comm_self),
                false => (mpi.Unpack)(packed, len, &mut 0, typed, count, of, host.comm_self),
            });
        }
        // MPICH 4.0 refuses `MPI_BOTTOM` here, so the addresses become offsets from another place.
        let shifted = make(|new| (mpi.Type_create_hindexed_block)(1, count, &-(packed.addr() as isize), of, new))?;
        with_handle(shifted, |handle| (mpi.Type_commit)(handle));
        let code = convert_on_host(host, (packed, 1, shifted), (packed, len), packs);
        types::free(host, shifted);
        code
    }
}
