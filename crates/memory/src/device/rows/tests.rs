use half::{bf16, f16};
use proptest::prelude::*;

use super::lanes::{BF16, F16, F32, LANES, Lanes};
use super::*;
use crate::Device;
use crate::device::simulated::{self, Behaviour};

fn encode(element: Element, values: &[f32]) -> Vec<u8> {
    let bytes = |&value: &f32| match element {
        Element::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        Element::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
        Element::F32 => value.to_ne_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

fn round(element: Element, value: f32) -> f32 {
    match element {
        Element::Bf16 => bf16::from_f32(value).to_f32(),
        Element::F16 => f16::from_f32(value).to_f32(),
        Element::F32 => value,
    }
}

fn noise(element: Element, len: usize, seed: u32) -> Vec<f32> {
    let mixed = |at: u32| (at ^ seed.rotate_left(13)).wrapping_mul(0x9e37_79b9) >> 8;
    (0..len as u32).map(|at| round(element, mixed(at) as f32 / 4e6 - 2.0)).collect()
}

fn place(stream: &mut Stream, bytes: &[u8]) -> Memory {
    let memory = stream.device().allocate(bytes.len(), "rows test").unwrap();
    stream.upload(&memory, bytes).unwrap();
    memory
}

/// Links in reverse order of their rows, so that no index is its own position.
fn fan_of(sizes: &[u32]) -> Fan {
    let ends = sizes.iter().scan(0, |end, size| Some(*end + size).inspect(|next| *end = *next));
    let starts: Vec<u32> = std::iter::once(0).chain(ends).collect();
    let links = sizes.iter().sum::<u32>();
    Fan::new(starts, (0..links).rev().collect(), noise(Element::F32, links as usize, 5)).unwrap()
}

fn spreads_and_sums_as_plain_loops_do(device: Device, row: RowType, sizes: &[u32], weighted: bool) {
    let (RowType { element, width }, count) = (row, sizes.len());
    let (fan, stream) = (fan_of(sizes), &mut device.stream().unwrap());
    let (links, groups) = (fan.reach(), Groups { fan: &fan, range: 0..count, weighted });
    let weights: Vec<_> = fan.links().map(|link| if weighted { link.1 } else { 1.0 }).collect();
    let members = |group: usize| {
        fan.rows(group..group + 1).iter().map(|&it| (it as usize, weights[links - 1 - it as usize]))
    };
    let (few, many) = (noise(element, count * width, 1), noise(element, links * width, 2));
    let [few_rows, many_rows] = [&few, &many].map(|it| place(stream, &encode(element, it)));

    let picks: Vec<u32> = (0..count as u32).rev().collect();
    let (mut spread, mut products) = (vec![0.0; links * width], vec![0.0; links]);
    for (group, &pick) in picks.iter().enumerate() {
        for ((link, weight), at) in members(group).flat_map(|it| (0..width).map(move |at| (it, at)))
        {
            let value = few[pick as usize * width + at];
            spread[link * width + at] = value * weight;
            products[link] += f64::from(value * many[link * width + at]);
        }
    }
    let [to, into] = [row.len_bytes(), 4].map(|size| place(stream, &vec![0xff; links * size]));
    let from = [Rows { memory: &few_rows, indices: Some(&picks) }];
    let dots = Some(Dots { with: &many_rows, into: &into });
    stream.spread_rows(row, &to, &from, groups.clone(), dots).unwrap();
    assert!(stream.download(&to).unwrap() == encode(element, &spread));
    for (bytes, expected) in stream.download(&into).unwrap().as_chunks().0.iter().zip(products) {
        assert!((f64::from(f32::from_ne_bytes(*bytes)) - expected).abs() < 1e-5 * width as f64);
    }

    let own = |index: usize| {
        let term = |(link, weight): (usize, f32)| many[link * width + index % width] * weight;
        round(element, members(index / width).map(term).fold(0.0, |total, term| total + term))
    };
    let to = place(stream, &vec![0xff; count * row.len_bytes()]);
    stream.sum_rows(row, &to, &many_rows, groups.clone(), [&[], &[]]).unwrap();
    let sums: Vec<_> = (0..count * width).map(own).collect();
    assert!(stream.download(&to).unwrap() == encode(element, &sums));

    let in_order = [Rows { memory: &few_rows, indices: None }];
    stream.sum_rows(row, &to, &many_rows, groups, [&from, &in_order]).unwrap();
    let mirrored = |index: usize| few[(count - 1 - index / width) * width + index % width];
    let total = |index| 0.0 + mirrored(index) + sums[index] + few[index];
    let totals: Vec<_> = (0..count * width).map(total).collect();
    assert!(stream.download(&to).unwrap() == encode(element, &totals));
}

const ELEMENTS: [Element; 3] = [Element::Bf16, Element::F16, Element::F32];

proptest! {
    #[test]
    fn any_rows_are_spread_and_summed_bit_for_bit(
        element in prop::sample::select(&ELEMENTS[..]),
        width in 1usize..100,
        sizes in prop::collection::vec(0u32..6, 0..8),
        weighted: bool,
    ) {
        spreads_and_sums_as_plain_loops_do(Device::Cpu, RowType { element, width }, &sizes, weighted);
    }
}

#[test]
fn results_too_large_for_the_cache_are_the_same() {
    for width in [4096 + 8, 4096 + 1] {
        let row = RowType { element: Element::F32, width };
        spreads_and_sums_as_plain_loops_do(Device::Cpu, row, &[4; 260], true);
    }
}

#[test]
fn a_device_follows_tables_that_were_dropped_before_it_ran() {
    let row = RowType { element: Element::Bf16, width: 45 };
    spreads_and_sums_as_plain_loops_do(simulated::new(Behaviour::default()), row, &[3, 0, 2], true);
}

#[test]
fn a_weight_that_is_any_nan_gives_nan() {
    let fan = Fan::new(vec![0, 1], vec![0], vec![f32::from_bits(u32::MAX >> 1)]).unwrap();
    let (row, rows) = (RowType { element: Element::Bf16, width: 1 }, [1.0; 2]);
    let [to, from] = rows.map(|value| Memory::from(encode(row.element, &[value])));
    let groups = Groups { fan: &fan, range: 0..1, weighted: true };
    Device::Cpu.stream().unwrap().sum_rows(row, &to, &from, groups, [&[], &[]]).unwrap();
    assert!(bf16::from_ne_bytes(to.to_vec().try_into().unwrap()).is_nan());
}

#[test]
fn rows_outside_their_memory_are_refused() {
    let (row, fan) = (RowType { element: Element::F32, width: 2 }, fan_of(&[2, 1]));
    let groups = || Groups { fan: &fan, range: 0..2, weighted: true };
    let stream = &mut Device::Cpu.stream().unwrap();
    let [one, two, three] = [1, 2, 3].map(|rows| Memory::from(vec![0; 8 * rows]));
    let rows = |memory, indices| [Rows { memory, indices }];
    stream.spread_rows(row, &three, &rows(&two, None), groups(), None).unwrap();
    let dots = Some(Dots { with: &three, into: &one });
    let refused = [
        stream.spread_rows(row, &two, &rows(&two, None), groups(), None),
        stream.spread_rows(row, &three, &rows(&one, None), groups(), None),
        stream.spread_rows(row, &three, &rows(&two, Some(&[0, 2])), groups(), None),
        stream.spread_rows(row, &three, &rows(&two, None), groups(), dots),
        stream.sum_rows(row, &one, &three, groups(), [&[], &[]]),
        stream.sum_rows(row, &two, &two, groups(), [&[], &[]]),
        stream.sum_rows(row, &two, &three, groups(), [&rows(&one, Some(&[2])), &[]]),
        stream.sum_rows(row, &two, &three, groups(), [&[], &rows(&one, Some(&[0, 1]))]),
        stream.sum_rows(row, &two, &three, Groups { range: 1..3, ..groups() }, [&[], &[]]),
    ];
    assert!(refused.iter().all(Result::is_err), "{refused:?}");
    assert!(Fan::new(vec![0, 2, 1], vec![0], vec![0.0]).is_err());
    assert!(Fan::new(vec![0, 257], vec![0; 257], vec![0.0; 257]).is_err());
}

/// Every 16-bit pattern, scaled and stored again, with the order of the values in between.
unsafe fn scaled<L: Lanes, const E: u8>(weight: f32) -> (Vec<u8>, Vec<u32>) {
    let patterns: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    let (mut stored, mut seen) = (vec![0; patterns.len()], Vec::new());
    for at in (0..patterns.len()).step_by(LANES * if E == F32 { 4 } else { 2 }) {
        // SAFETY: both have a whole step from `at` on; the rest is the caller's promise.
        unsafe {
            let values = L::load::<E>(patterns.as_ptr().add(at)).mul(L::splat(weight));
            values.store::<E>(stored.as_mut_ptr().add(at), false);
            seen.extend(values.values::<E>().map(f32::to_bits));
            seen.extend(values.round::<E>().values::<E>().map(f32::to_bits));
        }
    }
    (stored, seen)
}

#[test]
fn every_kind_of_processor_rounds_alike() {
    type Plain = [f32; LANES];
    for weight in [1.0, 0.3337, 1.5, 3e-5, 7e4] {
        // SAFETY: plain loops need no special instructions.
        let plain = unsafe {
            [
                scaled::<Plain, BF16>(weight),
                scaled::<Plain, F16>(weight),
                scaled::<Plain, F32>(weight),
            ]
        };
        let products = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32() * weight);
        assert!(plain[1].0 == encode(Element::F16, &products.collect::<Vec<_>>()));
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            use super::lanes::x86::Avx2;
            // SAFETY: the instructions are present.
            let vectors = unsafe {
                [
                    scaled::<Avx2, BF16>(weight),
                    scaled::<Avx2, F16>(weight),
                    scaled::<Avx2, F32>(weight),
                ]
            };
            assert!(vectors == plain);
        }
    }
}
