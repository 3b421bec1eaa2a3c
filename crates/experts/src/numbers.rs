//! Expert ids and weights, from host memory of the dtypes that routers give.

use bytemuck::Pod;
use half::{bf16, f16};
use tensorweir_memory::{Error, Memory, Result};
use tensorweir_transfer::DType;

/// The id of a slot that goes nowhere.
pub(crate) const UNUSED: u32 = u32::MAX;

fn convert<T: Pod, U>(memory: &Memory, mut each: impl FnMut(T) -> U) -> Vec<U> {
    let mut result = Vec::with_capacity(memory.len_bytes() / size_of::<T>());
    let mut batch = [T::zeroed(); 256];
    for at in (0..memory.len_bytes()).step_by(size_of_val(&batch)) {
        let len = ((memory.len_bytes() - at) / size_of::<T>()).min(batch.len());
        memory.read(at, bytemuck::cast_slice_mut(&mut batch[..len]));
        result.extend(batch[..len].iter().map(|&item| each(item)));
    }
    result
}

pub(crate) fn ids(
    memory: &Memory,
    dtype: &DType,
    experts: usize,
    top_k: usize,
) -> Result<Vec<u32>> {
    fn read<T: Pod + Into<i64>>(memory: &Memory, experts: i64, top_k: usize) -> Result<Vec<u32>> {
        // Sign bits in place of comparisons, so that the loop is vectorised on any processor.
        let beyond = |id: i64| id.wrapping_add(1) | (experts - 1).wrapping_sub(id);
        let mut any = 0;
        let ids = convert(memory, |id: T| {
            any |= beyond(id.into());
            id.into() as u32
        });
        if any >= 0 {
            return Ok(ids);
        }
        let all = convert(memory, T::into);
        let slot = all.iter().position(|&id| beyond(id) < 0).unwrap_or(0);
        let (token, id) = (slot / top_k, all[slot]);
        Err(Error::invalid(format_args!(
            "expert_ids[{token}, {}] is {id}, which is out of range: there are {experts} experts, \
             and -1 is for an unused slot",
            slot % top_k
        )))
    }
    match dtype.name() {
        "int64" => read::<i64>(memory, experts as i64, top_k),
        "int32" => read::<i32>(memory, experts as i64, top_k),
        "int16" => read::<i16>(memory, experts as i64, top_k),
        _ => Err(Error::invalid(format_args!(
            "expert_ids has dtype {dtype}, not int64, int32 or int16"
        ))),
    }
}

pub(crate) fn floats(name: &str, memory: &Memory, dtype: &DType) -> Result<Vec<f32>> {
    match dtype.name() {
        "float32" => Ok(convert(memory, |value: f32| value)),
        "bfloat16" => Ok(convert(memory, bf16::to_f32)),
        "float16" => Ok(convert(memory, f16::to_f32)),
        "float64" => Ok(convert(memory, |value: f64| value as f32)),
        _ => {
            Err(Error::invalid(format_args!("{name} has dtype {dtype}, not a floating-point one")))
        }
    }
}
