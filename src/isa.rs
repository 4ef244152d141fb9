//! The instruction sets for which kernels are compiled.

use std::sync::LazyLock;

/// An instruction set. Holding a value proves that this CPU has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Detected),
    #[cfg(target_arch = "x86_64")]
    Avx512(Detected),
}

/// Made only by [`Isa::available`].
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Detected(());

impl Isa {
    /// Those that this CPU has, the best last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // The first processors with AVX-512 lower their clocks for it. They lack VBMI2.
            let is_wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vbmi2");
            let all = [Self::Portable, Self::Avx2(Detected(())), Self::Avx512(Detected(()))];
            return all[..2 + usize::from(is_wide)].to_vec();
        }
        vec![Self::Portable]
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::available().pop().unwrap_or(Isa::Portable));
        *BEST
    }
}

/// The instruction set of the copy and reduction kernels in use: `avx512`, `avx2` or `portable`.
pub fn kernels() -> &'static str {
    match Isa::best() {
        Isa::Portable => "portable",
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(_) => "avx2",
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(_) => "avx512",
    }
}

/// Starts to fetch a line for writing, so that the store which needs it will not wait.
#[inline]
pub(crate) fn prefetch_to_write(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and a CPU that lacks this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// Starts to fetch a line for reading.
#[inline]
pub(crate) fn prefetch(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// Whether the cores pass lines to each other through one cache, as Intel's do. A ring that stays in their own caches is
/// then the quickest, by a third, and stores that bypass them never pay.
pub(crate) fn has_one_last_cache() -> bool {
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 has the instruction.
        return unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Genu";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *IS_INTEL
}

/// The bytes of the cache at level 2 or 3, or a common size where the system does not say.
pub(crate) fn cache_size(level: usize) -> usize {
    let text =
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size")).unwrap_or_default();
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map_or(if level == 2 { 1 << 20 } else { 32 << 20 }, |size| size as usize)
}

/// The processor's counter. It goes up at a steady rate, which only a comparison with a clock tells.
#[inline(always)]
pub(crate) fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets every process read this register.
    return unsafe {
        let ticks;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack, preserves_flags));
        ticks
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return std::time::Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock"))
        .as_nanos() as u64;
}
