//! 32 fp32 values in registers, for any processor and for AVX2. Both give the same bits.

use half::{bf16, f16};

pub(super) const LANES: usize = 32;
pub(super) const BF16: u8 = super::Element::Bf16 as u8;
pub(super) const F16: u8 = super::Element::F16 as u8;
pub(super) const F32: u8 = super::Element::F32 as u8;

/// `E` is the element that the values have in memory, which may decide their order in registers.
///
/// # Safety
/// Every method needs the instructions of its type, and a pointer must be to [`LANES`] elements.
pub(super) trait Lanes: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn load<const E: u8>(from: *const u8) -> Self;
    /// Rounds to the nearest, and to even. With `streaming`, `to` must be aligned to 32 bytes.
    unsafe fn store<const E: u8>(self, to: *mut u8, streaming: bool);
    /// The values as they would come back from memory.
    #[inline(always)]
    unsafe fn round<const E: u8>(self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { through_memory::<Self, E>(self) }
    }
    /// The values in the order of memory.
    unsafe fn values<const E: u8>(self) -> [f32; LANES];
    /// Only a hint, so any address will do.
    unsafe fn prefetch(_address: usize) {}
}

#[inline(always)]
unsafe fn through_memory<L: Lanes, const E: u8>(values: L) -> L {
    let mut stored = [0; 4 * LANES];
    // SAFETY: the caller's promise, and the buffer holds the widest elements.
    unsafe {
        values.store::<E>(stored.as_mut_ptr(), false);
        L::load::<E>(stored.as_ptr())
    }
}

/// Loops that the compiler vectorises with what every processor of the target has.
impl Lanes for [f32; LANES] {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    unsafe fn load<const E: u8>(from: *const u8) -> Self {
        use half::slice::HalfFloatSliceExt;
        // SAFETY: the caller's promise.
        unsafe {
            match E {
                BF16 => (from.cast::<[u16; LANES]>().read_unaligned())
                    .map(|bits| f32::from_bits(u32::from(bits) << 16)),
                F16 => {
                    let mut values = [0.0; LANES];
                    from.cast::<[f16; LANES]>().read_unaligned().convert_to_f32_slice(&mut values);
                    values
                }
                _ => from.cast::<Self>().read_unaligned(),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const E: u8>(self, to: *mut u8, _: bool) {
        use half::slice::HalfFloatSliceExt;
        // SAFETY: the caller's promise.
        unsafe {
            match E {
                BF16 => to.cast::<[bf16; LANES]>().write_unaligned(self.map(bf16::from_f32)),
                F16 => {
                    let mut halves = [f16::ZERO; LANES];
                    halves.convert_from_f32_slice(&self);
                    to.cast::<[f16; LANES]>().write_unaligned(halves);
                }
                _ => to.cast::<Self>().write_unaligned(self),
            }
        }
    }

    #[inline(always)]
    unsafe fn values<const E: u8>(self) -> [f32; LANES] {
        self
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use super::{BF16, F16, LANES, Lanes, through_memory};

    /// Needs AVX2 and F16C. Of each 16 bfloat16, the even ones are in one register and the odd ones
    /// in the next, which takes a shift and a mask and no shuffle.
    #[derive(Clone, Copy)]
    pub(in super::super) struct Avx2([__m256; 4]);

    const HIGH_HALF: i32 = -1 << 16;

    /// Leaves a bfloat16 in the high half of each value. A NaN's low half must be zero, as it is in
    /// one that came from a bfloat16 or from the processor, or a carry could make it a number.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn round_bf16(values: __m256) -> __m256i {
        let bits = _mm256_castps_si256(values);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn pack_bf16(even: __m256, odd: __m256) -> __m256i {
        _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(round_bf16(even)), round_bf16(odd))
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn pack_f16(low: __m256, high: __m256) -> __m256i {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        _mm256_set_m128i(_mm256_cvtps_ph::<NEAREST>(high), _mm256_cvtps_ph::<NEAREST>(low))
    }

    // Closures would not have the caller's instructions, so the four registers are spelt out.
    macro_rules! each {
        ($index:ident => $value:expr) => {
            each!($index => $value, 0 1 2 3)
        };
        ($index:ident => $value:expr, $($number:literal)*) => {
            [$({ let $index: usize = $number; $value }),*]
        };
    }

    impl Lanes for Avx2 {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the caller's promise.
            Self([unsafe { _mm256_set1_ps(value) }; 4])
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            // SAFETY: the caller's promise.
            unsafe { Self(each!(i => _mm256_add_ps(self.0[i], other.0[i]))) }
        }

        #[inline(always)]
        unsafe fn mul(self, other: Self) -> Self {
            // SAFETY: the caller's promise.
            unsafe { Self(each!(i => _mm256_mul_ps(self.0[i], other.0[i]))) }
        }

        #[inline(always)]
        unsafe fn load<const E: u8>(from: *const u8) -> Self {
            // SAFETY: the caller's promise.
            unsafe {
                Self(each!(i => match E {
                    BF16 => {
                        let pairs = _mm256_loadu_si256(from.add(i / 2 * 32).cast());
                        _mm256_castsi256_ps(match i % 2 {
                            0 => _mm256_slli_epi32::<16>(pairs),
                            _ => _mm256_and_si256(pairs, _mm256_set1_epi32(HIGH_HALF)),
                        })
                    }
                    F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.add(i * 16).cast())),
                    _ => _mm256_loadu_ps(from.add(i * 32).cast()),
                }))
            }
        }

        #[inline(always)]
        unsafe fn store<const E: u8>(self, to: *mut u8, streaming: bool) {
            let Self(values) = self;
            for i in 0..if matches!(E, BF16 | F16) { 2 } else { 4 } {
                // SAFETY: the caller's promise.
                unsafe {
                    let bits = match E {
                        BF16 => pack_bf16(values[2 * i], values[2 * i + 1]),
                        F16 => pack_f16(values[2 * i], values[2 * i + 1]),
                        _ => _mm256_castps_si256(values[i]),
                    };
                    match streaming {
                        true => _mm256_stream_si256(to.add(i * 32).cast(), bits),
                        false => _mm256_storeu_si256(to.add(i * 32).cast(), bits),
                    }
                }
            }
        }

        #[inline(always)]
        unsafe fn round<const E: u8>(self) -> Self {
            // SAFETY: the caller's promise.
            unsafe {
                if E != BF16 {
                    return through_memory::<Self, E>(self);
                }
                let high = _mm256_set1_epi32(HIGH_HALF);
                Self(each!(i => _mm256_castsi256_ps(_mm256_and_si256(round_bf16(self.0[i]), high))))
            }
        }

        #[inline(always)]
        unsafe fn values<const E: u8>(self) -> [f32; LANES] {
            let held: [f32; LANES] = bytemuck::cast(self.0);
            let place = |at: usize| at / 16 * 16 + at % 2 * 8 + at % 16 / 2;
            if E == BF16 { std::array::from_fn(|at| held[place(at)]) } else { held }
        }

        #[inline(always)]
        unsafe fn prefetch(address: usize) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address as _) };
        }
    }
}
