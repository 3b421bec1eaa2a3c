//! Converting between floating-point types while reading, with torch's rounding.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tensorweir_memory::Memory;
use tensorweir_memory::device::Element;

/// Numbers converted at a time.
const BATCH: usize = 2048;

fn widen(from: Element, bytes: &[u8], numbers: &mut [f32]) {
    fn each<T, const N: usize>(bytes: &[u8], into: &mut [T], read: impl Fn([u8; N]) -> T) {
        into.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, &from)| *to = read(from));
    }
    match from {
        Element::F32 => each(bytes, numbers, f32::from_le_bytes),
        Element::Bf16 => each(bytes, numbers, |[a, b]| f32::from_le_bytes([0, 0, a, b])),
        Element::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..numbers.len()];
            each(bytes, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(numbers);
        }
    }
}

fn narrow(to: Element, numbers: &[f32], bytes: &mut [u8]) {
    fn each<T: Copy, const N: usize>(from: &[T], into: &mut [u8], write: impl Fn(T) -> [u8; N]) {
        into.as_chunks_mut().0.iter_mut().zip(from).for_each(|(to, &from)| *to = write(from));
    }
    match to {
        Element::F32 => each(numbers, bytes, f32::to_ne_bytes),
        Element::Bf16 => each(numbers, bytes, |number| bf16::from_f32(number).to_ne_bytes()),
        Element::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..numbers.len()];
            halves.convert_from_f32_slice(numbers);
            each(halves, bytes, f16::to_ne_bytes);
        }
    }
}

/// Writes numbers of type `from` into a memory as `to`, from the element `first` on.
pub(super) fn convert(bytes: &[u8], from: Element, to: Element, into: &Memory, mut first: usize) {
    let (mut numbers, mut converted) = ([0.0; BATCH], [0; 4 * BATCH]);
    for batch in bytes.chunks(BATCH * from.size_bytes()) {
        let count = batch.len() / from.size_bytes();
        let converted = &mut converted[..count * to.size_bytes()];
        if (from, to) == (Element::Bf16, Element::F32) {
            // By far the commonest, and only a shift.
            let pairs = converted.as_chunks_mut().0.iter_mut().zip(batch.as_chunks().0);
            pairs.for_each(|(to, &from)| {
                *to = (u32::from(u16::from_le_bytes(from)) << 16).to_ne_bytes()
            });
        } else {
            widen(from, batch, &mut numbers[..count]);
            narrow(to, &numbers[..count], converted);
        }
        into.write(first * to.size_bytes(), converted);
        first += count;
    }
}
