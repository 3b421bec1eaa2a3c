//! Named tensors in pool memory, from a safetensors file or made up.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use tensorweir::weights::Weight;
use tensorweir::{DType, Tensor};

use crate::Result;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A small transformer's shapes, filled with noise.
pub fn make() -> Result<Vec<Weight>> {
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut shapes = vec![("embedding".to_owned(), vec![16_384, 512])];
    for layer in 0..8 {
        shapes.push((format!("layers.{layer}.norm"), vec![512]));
        shapes.push((format!("layers.{layer}.attention"), vec![4, 512, 512]));
        shapes.push((format!("layers.{layer}.mlp"), vec![2, 512, 2048]));
    }
    let make = |(name, shape)| Ok(Weight::new(name, &read_tensor(&mut noise, shape, DType::BF16)?));
    shapes.into_iter().map(make).collect()
}

/// Reads each tensor from the file into the pool, so that memory holds the model only once.
pub fn load(path: &Path) -> Result<Vec<Weight>> {
    let status = fs::metadata(path)?;
    if !status.is_file() {
        let what = if status.is_dir() { "a directory" } else { "not a regular file" };
        return Err(format!("it is {what}; name one .safetensors file").into());
    }
    let mut file = File::open(path)?;
    let header = read_header(&mut file, status.len())?;
    let load = |name: String| {
        let (shape, dtype) = form(header.info(&name).expect("the header lists it"));
        let tensor = read_tensor(&mut file, shape, dtype)
            .map_err(|cause| format!("tensor {name:?}: {cause}"))?;
        Ok(Weight::new(name, &tensor))
    };
    header.offset_keys().into_iter().map(load).collect()
}

/// The file is the header's length, the header in JSON, and then the tensors with no gaps.
fn read_header(file: &mut File, file_bytes: u64) -> Result<Metadata> {
    let mut start = [0; 8];
    let Some(rest_bytes) = file_bytes.checked_sub(8) else {
        return Err(format!("it is not a safetensors file: it has only {file_bytes} bytes").into());
    };
    file.read_exact(&mut start)?;
    if &start == b"version " {
        return Err("it looks like a Git LFS pointer; fetch the model with `git lfs pull`".into());
    }
    let header_bytes = u64::from_le_bytes(start);
    if header_bytes > MAX_HEADER_BYTES {
        return Err("it is not a safetensors file: it does not start with a header's length".into());
    }
    let found = rest_bytes.checked_sub(header_bytes).ok_or("it is truncated, inside its header")?;
    let json = io::BufReader::new(file.take(header_bytes));
    let header: Metadata = serde_json::from_reader(json).map_err(|cause| {
        format!("it is not a safetensors file: {}", cause.to_string().escape_debug())
    })?;
    let listed = header.data_len() as u64;
    if found != listed {
        let what = if found < listed { "truncated" } else { "too long" };
        return Err(
            format!("it is {what}: it lists {listed} bytes of tensors and has {found}").into()
        );
    }
    Ok(header)
}

fn form(info: &TensorInfo) -> (Vec<usize>, DType) {
    let dtype = match info.dtype {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        // Elements of less than a byte move as the bytes that they are packed in.
        packed if packed.bitsize() < 8 => {
            return (vec![info.data_offsets.1 - info.data_offsets.0], DType::U8);
        }
        other => DType::new(other.to_string(), other.bitsize() / 8),
    };
    (info.shape.clone(), dtype)
}

fn read_tensor(source: &mut impl Read, shape: Vec<usize>, dtype: DType) -> Result<Tensor> {
    let tensor = Tensor::empty(shape, dtype, "weights")?;
    let (memory, mut buffer) = (tensor.memory(), [0; 1 << 16]);
    for offset in (0..memory.len_bytes()).step_by(buffer.len()) {
        let len = buffer.len().min(memory.len_bytes() - offset);
        source.read_exact(&mut buffer[..len])?;
        memory.write(offset, &buffer[..len]);
    }
    Ok(tensor)
}
