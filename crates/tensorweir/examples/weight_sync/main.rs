//! Weight sync: one process publishes a model, and a second pulls all of it.
//!
//! ```text
//! cargo run --release --example weight_sync [MODEL.safetensors]
//! ```

mod model;

use std::io::{self, Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use tensorweir::weights::{Manifest, Published, PullOptions, Puller, Weight};
use tensorweir::{Bytes, Engine, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What the owner tells the puller: the manifest's bytes, and a digest of each weight to check it by.
type Message = (Vec<u8>, Vec<[u8; 32]>);

const USAGE: &str = "\
usage: weight_sync [MODEL.safetensors]

Loads a checkpoint, or makes a small model, and has a second process pull and check every tensor.";
/// The argument with which this program starts itself as the second process.
const PULLER: &str = "--puller";
const REPEATS: usize = 5;

/// The first process: publishes the model, and keeps it open until the second has finished.
fn own(model: Vec<Weight>) -> Result<()> {
    let engine = Engine::new()?;
    let published = Published::new(&engine, &model, 0)?;

    // A manifest is a secret, and any user can read a command line, so it goes through a pipe.
    let digests = model.iter().map(|weight| digest(&weight.tensor)).collect();
    let message: Message = (published.manifest().as_bytes().to_vec(), digests);
    let mut puller =
        Command::new(std::env::current_exe()?).arg(PULLER).stdin(Stdio::piped()).spawn()?;
    let sent = postcard::to_io(&message, puller.stdin.take().expect("it is piped")).map(drop);
    match puller.wait()? {
        status if status.success() => Ok(sent?),
        status => Err(format!("the second process failed ({status})").into()),
    }
}

/// The second process: allocates what the manifest describes, pulls it and checks it.
fn pull() -> Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let (manifest, digests): Message = postcard::from_bytes(&bytes)?;
    let manifest = Manifest::from_bytes(&manifest)?;

    let mut model = Vec::new();
    for (name, dtype, shape) in manifest.weights() {
        let shape = shape.expect("every weight is whole");
        model.push(Weight::new(name, &Tensor::zeros(shape, dtype.clone(), "weights")?));
    }

    let (engine, len_bytes) = (Engine::new()?, manifest.len_bytes());
    let puller = Puller::new([manifest])?;
    let timed_pull = || -> Result<_> {
        let start = Instant::now();
        let pull = puller.pull(&engine, &model, PullOptions::default())?;
        pull.wait()?;
        Ok((start.elapsed(), pull.paths().pop().map_or("none", |path| path.name())))
    };
    let (first, path) = timed_pull()?;
    for (Weight { name, tensor, .. }, expected) in model.iter().zip(&digests) {
        if digest(tensor) != *expected {
            return Err(format!("tensor {name:?} differs from the owner's").into());
        }
    }
    let mut later = (0..REPEATS).map(|_| Ok(timed_pull()?.0)).collect::<Result<Vec<_>>>()?;
    later.sort();

    let mut out = io::stdout();
    let speed = |time: Duration| {
        format!("{:.2} GB/s ({time:.1?})", len_bytes as f64 / time.as_secs_f64() / 1e9)
    };
    writeln!(out, "tensors      {}, {}, all match the owner's", model.len(), Bytes(len_bytes))?;
    let largest = model.iter().max_by_key(|weight| weight.tensor.memory().len_bytes());
    if let Some(Weight { name, tensor, .. }) = largest {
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
