//! Checkpoints in the safetensors format, whole or sharded. They are only ever opened for reading.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tensorweir_memory::device::Element;
use tensorweir_memory::{Count, Error, ErrorKind, Memory, Result};

use super::disk::{DiskFile, MIN_DIRECT_BYTES};
use super::{Chunk, cast, cut, run};

/// The format's own limit, which an index is held to as well.
const MAX_HEADER_BYTES: u64 = 100_000_000;

fn unfit(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Mismatch, format_args!("the checkpoint {path:?} {why}"))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| unfit(path, format_args!("cannot be read: {cause}"))
}

/// Refuses a pipe or a device, whose opening or reading might never end.
fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path).map_err(unreadable(path))?.is_file() {
        return Err(unfit(path, "is not a file"));
    }
    File::open(path).map_err(unreadable(path))
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    disk: DiskFile,
    stamp: (u64, SystemTime),
}

fn stamp(file: &File) -> io::Result<(u64, SystemTime)> {
    file.metadata().and_then(|found| Ok((found.len(), found.modified()?)))
}

/// A tensor in a checkpoint, which keeps its file open.
#[derive(Debug)]
pub struct Stored {
    shard: Arc<Shard>,
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<u64>,
}

impl Stored {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.shard.path
    }

    /// Its shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its type as torch names it or, where torch has none, as the file does.
    pub fn dtype(&self) -> String {
        let name = self.dtype.to_string().to_lowercase();
        let (letter, bits) = name.split_at(1);
        match (self.dtype, letter) {
            (Dtype::BF16, _) => "bfloat16".into(),
            (Dtype::F8_E4M3, _) => "float8_e4m3fn".into(),
            (Dtype::F8_E8M0, _) => "float8_e8m0fnu".into(),
            (_, "f") => format!("float{bits}"),
            (_, "i") => format!("int{bits}"),
            (_, "u") => format!("uint{bits}"),
            (_, "c") => format!("complex{bits}"),
            _ => name,
        }
    }

    /// All of it, as it is.
    pub fn whole(self: &Arc<Self>) -> Part {
        Part { tensor: self.clone(), bytes: self.bytes.clone(), cast: None }
    }

    /// Some of its elements, in row-major order, converted if `dtype` is not its own.
    pub fn part(self: &Arc<Self>, elements: Range<u64>, dtype: &str) -> Result<Part> {
        let (own, count) = (self.dtype(), self.shape.iter().product::<usize>() as u64);
        let cast = Element::named(&own).zip(Element::named(dtype)).filter(|(from, to)| from != to);
        let (name, size_bytes) = (&self.name, self.dtype.bitsize() as u64 / 8);
        if (cast.is_none() && own != dtype) || size_bytes == 0 {
            let why = format_args!("has {name:?} as {own}, which cannot be read as {dtype}");
            return Err(unfit(self.path(), why));
        }
        if elements.start > elements.end || elements.end > count {
            return Err(Error::invalid(format_args!("{name:?} has no elements {elements:?}")));
        }
        let at = |element| self.bytes.start + element * size_bytes;
        Ok(Part { tensor: self.clone(), bytes: at(elements.start)..at(elements.end), cast })
    }
}

/// Consecutive elements of a stored tensor. A block is one or more of these, end to end.
#[derive(Clone, Debug)]
pub struct Part {
    tensor: Arc<Stored>,
    bytes: Range<u64>,
    cast: Option<(Element, Element)>,
}

impl Part {
    /// Its length once it is read.
    pub fn len_bytes(&self) -> usize {
        let stored_bytes = (self.bytes.end - self.bytes.start) as usize;
        self.cast
            .map_or(stored_bytes, |(from, to)| stored_bytes / from.size_bytes() * to.size_bytes())
    }

    /// Reads parts into a memory of their total length, on the calling thread.
    pub fn read_into(parts: &[Self], into: &Memory) -> Result<()> {
        let len_bytes = parts.iter().map(Self::len_bytes).sum();
        crate::cache::check_destination(into, len_bytes)?;
        if !into.device().is_host() {
            return Err(Error::invalid("a checkpoint is read into host memory"));
        }
        run(Self::chunks(parts, into, false))
    }

    pub(crate) fn chunks(parts: &[Self], into: &Memory, is_direct: bool) -> Vec<Chunk> {
        let (mut chunks, mut start) = (Vec::<Chunk>::new(), 0);
        for part in parts {
            let own = into.slice(start..start + part.len_bytes()).expect("the lengths agree");
            start += part.len_bytes();
            for (at, memory) in cut(&own) {
                let part = part.clone();
                chunks.push(Box::new(move || part.read(at, &memory, is_direct)));
            }
        }
        chunks
    }

    /// Fills a memory with the bytes from `at` on, counted after conversion.
    fn read(&self, at: usize, into: &Memory, is_direct: bool) -> Result<()> {
        let Stored { shard, name, .. } = &*self.tensor;
        let is_direct = is_direct && self.bytes.end - self.bytes.start >= MIN_DIRECT_BYTES as u64;
        let result = match self.cast {
            None => shard.disk.read(self.bytes.start + at as u64, into, is_direct),
            Some((from, to)) => {
                let stored = |len_bytes| len_bytes / to.size_bytes() * from.size_bytes();
                let offset = self.bytes.start + stored(at) as u64;
                shard.disk.read_with(offset, stored(into.len_bytes()), is_direct, |at, bytes| {
                    cast::convert(bytes, from, to, into, at / from.size_bytes());
                })
            }
        };
        // A file that was saved over in place would otherwise give a mix of two models.
        if stamp(shard.disk.file()).is_ok_and(|now| now != shard.stamp) {
            let why = format_args!("has been changed or truncated while {name:?} streams from it");
            return Err(unfit(&shard.path, why));
        }
        result.map_err(|cause| {
            Error::system(format_args!("read {name:?} from {:?}", shard.path), cause)
        })
    }
}

/// The tensors of one model, in one or more files.
#[derive(Debug, Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Arc<Stored>>,
}

impl Checkpoint {
    /// Each path is a `.safetensors` file, the `.json` index of shards, or a folder of either.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut checkpoint = Self::default();
        paths.into_iter().try_for_each(|path| checkpoint.add(path.as_ref()))?;
        Ok(checkpoint)
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Arc<Stored>> {
        self.tensors.get(name)
    }

    /// Every tensor, by name.
    pub fn tensors(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.tensors.values()
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() {
            self.add_folder(path)
        } else if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) {
            self.add_index(path)
        } else {
            self.add_shard(path, |_| true)
        }
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let entries = fs::read_dir(folder).map_err(unreadable(folder))?.flatten();
        let names: BTreeSet<_> =
            entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        // The usual names come first, since variants and adapters may lie beside them. Names with
        // a leading dot are what macOS leaves in archives.
        let kinds: [fn(&str) -> bool; 4] = [
            |name| name == "model.safetensors",
            |name| name == "model.safetensors.index.json",
            |name| name.ends_with(".safetensors.index.json") && !name.starts_with('.'),
            |name| name.ends_with(".safetensors") && !name.starts_with('.'),
        ];
        let kind = kinds.into_iter().find(|kind| names.iter().any(|name| kind(name)));
        let kind = kind.ok_or_else(|| unfit(folder, "is a folder with no .safetensors file"))?;
        let mut paths = names.iter().filter(|name| kind(name)).map(|name| folder.join(name));
        paths.try_for_each(|path| match path.is_dir() {
            true => Err(unfit(&path, "is not a file")),
            false => self.add(&path),
        })
    }

    fn add_index(&mut self, path: &Path) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let mut text = String::new();
        let mut file = open_regular(path)?.take(MAX_HEADER_BYTES);
        file.read_to_string(&mut text).map_err(unreadable(path))?;
        let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| unfit(path, format_args!("is no index of shards: {cause}")))?;
        let mut firsts = BTreeMap::new();
        for (name, file) in &weight_map {
            firsts.entry(file).or_insert(name);
        }
        for (file, first) in firsts {
            let is_inside = |part| {
                matches!(part, std::path::Component::Normal(_) | std::path::Component::CurDir)
            };
            let shard = path.with_file_name(file);
            if !Path::new(file).components().all(is_inside) || !shard.exists() {
                let why = format_args!("puts {first:?} in {file:?}, which is not in its folder");
                return Err(unfit(path, why));
            }
            self.add_shard(&shard, |name| weight_map.get(name).is_none_or(|its| its == file))?;
        }
        match weight_map.iter().find(|(name, _)| self.get(name).is_none()) {
            Some((name, file)) => {
                Err(unfit(path, format_args!("puts {name:?} in {file:?}, which lacks it")))
            }
            None => Ok(()),
        }
    }

    fn add_shard(&mut self, path: &Path, is_its_own: impl Fn(&str) -> bool) -> Result<()> {
        let mut file = open_regular(path)?;
        let stamp = stamp(&file).map_err(unreadable(path))?;
        let (start, metadata) = read_header(path, &mut file, stamp.0)?;
        let disk = DiskFile::new(file, false).map_err(unreadable(path))?;
        let shard = Arc::new(Shard { path: path.to_owned(), disk, stamp });
        for name in metadata.offset_keys().into_iter().filter(|name| is_its_own(name)) {
            let info = metadata.info(&name).expect("it has just been listed");
            let at = |offset: usize| start.saturating_add(offset as u64);
            let bytes = at(info.data_offsets.0)..at(info.data_offsets.1);
            if bytes.end > stamp.0 {
                let (len, end) = (Count(stamp.0), Count(bytes.end));
                let why =
                    format_args!("is truncated: it has {len} bytes, and {name:?} ends at {end}");
                return Err(unfit(path, why));
            }
            if let Some(other) = self.get(&name) {
                let why = format_args!("has {name:?}, and so has {:?}; name one", other.path());
                return Err(unfit(path, why));
            }
            let (shard, dtype, shape) = (shard.clone(), info.dtype, info.shape.clone());
            self.tensors
                .insert(name.clone(), Arc::new(Stored { shard, name, dtype, shape, bytes }));
        }
        Ok(())
    }
}

/// Where the tensors start, and what they are.
fn read_header(path: &Path, file: &mut File, file_bytes: u64) -> Result<(u64, Metadata)> {
    let truncated = || unfit(path, "is truncated within its header");
    let mut front = [0; 8];
    file.read_exact(&mut front).map_err(|_| truncated())?;
    let len_bytes = u64::from_le_bytes(front);
    if len_bytes > MAX_HEADER_BYTES {
        let hint = match &front {
            b"version " => "; it is a Git LFS pointer, so run `git lfs pull`",
            [b'P', b'K', ..] | [0x80, ..] => "; it looks like the output of torch.save",
            _ => "",
        };
        return Err(unfit(path, format_args!("is not a safetensors file{hint}")));
    }
    if 8 + len_bytes > file_bytes {
        return Err(truncated());
    }
    let mut header = vec![0; len_bytes as usize];
    file.read_exact(&mut header).map_err(unreadable(path))?;
    let damaged = |cause: serde_json::Error| {
        unfit(path, format_args!("has a damaged header: {}", cause.to_string().escape_debug()))
    };
    Ok((8 + len_bytes, serde_json::from_slice(&header).map_err(damaged)?))
}
