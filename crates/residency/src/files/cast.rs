//! Converting between floating-point types while reading, with torch's rounding.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tensorweir_memory::Memory;

/// Numbers converted at a time.
const BATCH: usize = 2048;

/// A type that a stored tensor can be converted from and to as it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
}

impl Float {
    /// By its name in numpy and torch.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "float16" => Some(Self::F16),
            "bfloat16" => Some(Self::BF16),
            "float32" => Some(Self::F32),
            _ => None,
        }
    }

    pub(super) fn size_bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    fn widen(self, bytes: &[u8], numbers: &mut [f32]) {
        fn each<T, const N: usize>(bytes: &[u8], into: &mut [T], read: impl Fn([u8; N]) -> T) {
            into.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, &from)| *to = read(from));
        }
        match self {
            Self::F32 => each(bytes, numbers, f32::from_le_bytes),
            Self::BF16 => each(bytes, numbers, |[a, b]| f32::from_le_bytes([0, 0, a, b])),
            Self::F16 => {
                let halves = &mut [f16::ZERO; BATCH][..numbers.len()];
                each(bytes, halves, f16::from_le_bytes);
                halves.convert_to_f32_slice(numbers);
            }
        }
    }

    fn narrow(self, numbers: &[f32], bytes: &mut [u8]) {
        fn each<T: Copy, const N: usize>(
            from: &[T],
            into: &mut [u8],
            write: impl Fn(T) -> [u8; N],
        ) {
            into.as_chunks_mut().0.iter_mut().zip(from).for_each(|(to, &from)| *to = write(from));
        }
        match self {
            Self::F32 => each(numbers, bytes, f32::to_ne_bytes),
            Self::BF16 => each(numbers, bytes, |number| bf16::from_f32(number).to_ne_bytes()),
            Self::F16 => {
                let halves = &mut [f16::ZERO; BATCH][..numbers.len()];
                halves.convert_from_f32_slice(numbers);
                each(halves, bytes, f16::to_ne_bytes);
            }
        }
    }

    /// Writes numbers of this type into a memory as `to`, from the element `first` on.
    pub(super) fn convert(self, bytes: &[u8], to: Self, into: &Memory, mut first: usize) {
        let (mut numbers, mut converted) = ([0.0; BATCH], [0; 4 * BATCH]);
        for batch in bytes.chunks(BATCH * self.size_bytes()) {
            let count = batch.len() / self.size_bytes();
            let converted = &mut converted[..count * to.size_bytes()];
            if (self, to) == (Self::BF16, Self::F32) {
                // By far the commonest, and only a shift.
                let pairs = converted.as_chunks_mut().0.iter_mut().zip(batch.as_chunks().0);
                pairs.for_each(|(to, &from)| {
                    *to = (u32::from(u16::from_le_bytes(from)) << 16).to_ne_bytes()
                });
            } else {
                self.widen(batch, &mut numbers[..count]);
                to.narrow(&numbers[..count], converted);
            }
            into.write(first * to.size_bytes(), converted);
            first += count;
        }
    }
}
