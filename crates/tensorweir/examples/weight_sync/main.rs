//! Weight sync: one process holds a model, and a second pulls all of it in one transfer.
//!
//! ```text
//! cargo run --release --example weight_sync [MODEL.safetensors]
//! ```

mod model;

use std::io::{self, Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use tensorweir::{Bytes, Engine, Handle, RegionOptions, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What the owner tells the puller: the handle, and each tensor's name and digest.
type Manifest = (Handle, Vec<(String, [u8; 32])>);

const USAGE: &str = "\
usage: weight_sync [MODEL.safetensors]

Loads a checkpoint, or makes a small model, and has a second process pull and check every tensor.";
/// The argument with which this program starts itself as the second process.
const PULLER: &str = "--puller";
const REPEATS: usize = 5;

/// The first process: registers the model, and keeps it open until the second has finished.
fn own(model: Vec<(String, Tensor)>) -> Result<()> {
    let digests = model.iter().map(|(name, tensor)| (name.clone(), digest(tensor))).collect();
    let tensors: Vec<_> = model.into_iter().map(|(_, tensor)| tensor).collect();

    let engine = Engine::new()?;
    let region = engine.register(tensors, RegionOptions::read_only("weights"))?;

    // A handle is a secret, and any user can read a command line, so it goes through a pipe.
    let manifest: Manifest = (region.handle().clone(), digests);
    let mut puller =
        Command::new(std::env::current_exe()?).arg(PULLER).stdin(Stdio::piped()).spawn()?;
    let sent = postcard::to_io(&manifest, puller.stdin.take().expect("it is piped")).map(drop);
    match puller.wait()? {
        status if status.success() => Ok(sent?),
        status => Err(format!("the second process failed ({status})").into()),
    }
}

/// The second process: allocates what the handle describes, pulls it and checks it.
fn pull() -> Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let (handle, digests): Manifest = postcard::from_bytes(&bytes)?;

    let mut tensors = Vec::new();
    for part in (0..handle.len()).filter_map(|index| handle.get(index)) {
        let (shape, dtype) = part.shape().zip(part.dtype()).expect("a part is one tensor");
        tensors.push(Tensor::zeros(shape, dtype.clone(), "weights")?);
    }

    let engine = Engine::new()?;
    let timed_pull = || -> Result<_> {
        let start = Instant::now();
        let transfer = engine.read(&handle, &tensors)?;
        transfer.wait()?;
        Ok((start.elapsed(), transfer.path().expect("it has succeeded")))
    };
    let (first, path) = timed_pull()?;
    for (tensor, (name, expected)) in tensors.iter().zip(&digests) {
        if digest(tensor) != *expected {
            return Err(format!("tensor {name:?} differs from the owner's").into());
        }
    }
    let mut later = (0..REPEATS).map(|_| Ok(timed_pull()?.0)).collect::<Result<Vec<_>>>()?;
    later.sort();

    let (mut out, len_bytes) = (io::stdout(), handle.len_bytes());
    let speed = |time: Duration| {
        format!("{:.2} GB/s ({time:.1?})", len_bytes as f64 / time.as_secs_f64() / 1e9)
    };
    writeln!(out, "tensors      {}, {}, all match the owner's", tensors.len(), Bytes(len_bytes))?;
    let largest =
        tensors.iter().zip(&digests).max_by_key(|(tensor, _)| tensor.memory().len_bytes());
    if let Some((tensor, (name, _))) = largest {
        writeln!(out, "largest      {name:?}, {}{:?}", tensor.dtype(), tensor.shape())?;
    }
    writeln!(out, "path         {path}")?;
    writeln!(out, "first pull   {}, with connecting", speed(first))?;
    writeln!(out, "later pulls  {}, median of {REPEATS}", speed(later[REPEATS / 2]))?;
    Ok(writeln!(out, "\n{}", tensorweir::usage()?)?)
}

/// Peers may write to a tensor's memory, so it is never lent as a slice: bytes are copied out.
fn digest(tensor: &Tensor) -> [u8; 32] {
    let (memory, mut hasher, mut buffer) = (tensor.memory(), blake3::Hasher::new(), [0; 1 << 16]);
    for offset in (0..memory.len_bytes()).step_by(buffer.len()) {
        let len = buffer.len().min(memory.len_bytes() - offset);
        memory.read(offset, &mut buffer[..len]);
        hasher.update(&buffer[..len]);
    }
    hasher.finalize().into()
}

fn main() -> ExitCode {
    let result = match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => model::make().and_then(own),
        [flag] if flag == PULLER => pull(),
        [flag] if flag == "--help" || flag == "-h" => {
            writeln!(io::stdout(), "{USAGE}").map_err(Into::into)
        }
        [path] if !path.as_encoded_bytes().starts_with(b"-") => model::load(path.as_ref())
            .map_err(|cause| format!("cannot load {path:?}: {cause}").into())
            .and_then(own),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = result {
        eprintln!("weight_sync: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
