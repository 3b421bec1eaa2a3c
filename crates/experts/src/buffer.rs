//! [`Buffer`]: the memory that the layers of one geometry share. It keeps nothing for a layer.
//!
//! What other ranks read lies on *shelves*, one for even rounds and one for odd. A shelf that is too
//! small is replaced, and the post that points to the new one carries its handle. So growing needs
//! no round of its own.

use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::{Device, Error, Memory, Result};
use tensorweir_transfer::{Engine, Handle, Region, RegionOptions, Tensor, View};

use crate::Geometry;
use crate::group::{Group, open};
use crate::patience::Patience;
use crate::post::{Parcel, garbled};

pub(crate) const HOLDER: &str = "expert exchange";
/// Two of them must fit in a post. Each address of the engine adds about 20.
const MAX_HANDLE_BYTES: usize = 2 << 10;
const MIN_SHELF_BYTES: usize = 256 << 10;

/// Room for more than is needed now, so that changing sizes rarely need another shelf.
fn roomy(len_bytes: usize) -> usize {
    (len_bytes + len_bytes / 4).next_multiple_of(MIN_SHELF_BYTES)
}

/// A shelf has one of these, since letters stay on the host when rows are on a device.
#[derive(Clone, Copy)]
pub(crate) enum Goods {
    Letters = 0,
    Rows = 1,
}

pub(crate) struct Shelf {
    _region: Region,
    pub(crate) memory: Memory,
    handle: Vec<u8>,
    /// The ranks that have opened it, in a round that went ahead.
    pub(crate) known_to: Vec<bool>,
}

impl Shelf {
    pub(crate) fn parcel(&self, range: std::ops::Range<usize>) -> Parcel<'_> {
        Parcel::Shelved { handle: &self.handle, offset_bytes: range.start, len_bytes: range.len() }
    }
}

/// Another rank's shelf.
pub(crate) struct Opened {
    bytes: Vec<u8>,
    pub(crate) handle: Handle,
    pub(crate) view: Option<View>,
}

/// What there is for each parity of the round, and each kind of goods.
type Pairs<T> = [[Option<T>; 2]; 2];

pub(crate) struct Buffer {
    pub(crate) device: Device,
    shelves: Pairs<Shelf>,
    /// By rank.
    opened: Vec<Pairs<Opened>>,
    /// Where the engine puts the rows of ranks that cannot be mapped.
    mirror: Option<Memory>,
    /// A shelf of rows starts this large if the capacity is fixed.
    least_bytes: usize,
    /// The last even and odd rounds whose posts pointed to it.
    pub(crate) rounds: [u64; 2],
    _claim: Claim,
}

impl Buffer {
    pub(crate) fn new(geometry: &Geometry, device: Device, ranks: usize) -> Result<Self> {
        let holder = format!("{HOLDER} ({geometry})");
        Ok(Self {
            _claim: ledger::claim(Resource::ExchangeBuffers, &device.to_string(), &holder, 1)?,
            device,
            shelves: Default::default(),
            opened: (0..ranks).map(|_| Default::default()).collect(),
            mirror: None,
            least_bytes: geometry.capacity.unwrap_or(0)
                * geometry.hidden
                * geometry.dtype.size_bytes(),
            rounds: [0; 2],
        })
    }

    fn device_of(&self, goods: Goods) -> Device {
        if matches!(goods, Goods::Rows) { self.device } else { Device::Cpu }
    }

    pub(crate) fn shelf(&self, round: u64, goods: Goods) -> Option<&Shelf> {
        self.shelves[round as usize % 2][goods as usize].as_ref()
    }

    pub(crate) fn shelf_mut(&mut self, round: u64, goods: Goods) -> Option<&mut Shelf> {
        self.shelves[round as usize % 2][goods as usize].as_mut()
    }

    /// The start of this round's shelf, which no rank is reading any more.
    pub(crate) fn stock(
        &mut self,
        engine: &Engine,
        round: u64,
        goods: Goods,
        len_bytes: usize,
    ) -> Result<Memory> {
        let (device, ranks) = (self.device_of(goods), self.opened.len());
        let least_bytes = if matches!(goods, Goods::Rows) { self.least_bytes } else { 0 };
        let place = &mut self.shelves[round as usize % 2][goods as usize];
        if let Some(part) = place.as_ref().and_then(|shelf| shelf.memory.slice(0..len_bytes)) {
            return Ok(part);
        }
        *place = None;
        let size = if len_bytes <= least_bytes { least_bytes } else { roomy(len_bytes) };
        let memory =
            device.allocate(size, HOLDER).or_else(|_| device.allocate(len_bytes, HOLDER))?;
        let region =
            engine.register(Tensor::from(memory.clone()), RegionOptions::read_only(HOLDER))?;
        let (handle, part) = (region.handle().to_bytes(), memory.slice(0..len_bytes));
        if handle.len() > MAX_HANDLE_BYTES {
            return Err(Error::invalid(
                "the engine listens on too many addresses; give one as host",
            ));
        }
        *place = Some(Shelf { _region: region, memory, handle, known_to: vec![false; ranks] });
        Ok(part.expect("the shelf was sized for it"))
    }

    pub(crate) fn mirror(&mut self, len_bytes: usize) -> Result<Memory> {
        if let Some(part) = self.mirror.as_ref().and_then(|mirror| mirror.slice(0..len_bytes)) {
            return Ok(part);
        }
        self.mirror = None;
        let mirror = self.mirror.insert(self.device.allocate(roomy(len_bytes), HOLDER)?);
        Ok(mirror.slice(0..len_bytes).expect("the mirror was sized for it"))
    }

    /// The shelf that has this handle, of the rank that has this number and name.
    pub(crate) fn open(
        &mut self,
        group: &Group,
        (rank, name): (usize, &str),
        (round, goods): (u64, Goods),
        bytes: &[u8],
        patience: &Patience<'_>,
    ) -> Result<&Opened> {
        let (engine, device) = (group.engine(), self.device_of(goods));
        let place = &mut self.opened[rank][round as usize % 2][goods as usize];
        let opened = match place.take().filter(|opened| opened.bytes == bytes) {
            Some(opened) => opened,
            None => {
                let handle = Handle::from_bytes(bytes).map_err(|_| garbled(name))?;
                let mapped_for = group.shares_boards(rank).then_some(device);
                let view = open(engine, (&handle, name), mapped_for, patience)?;
                Opened { bytes: bytes.to_vec(), handle, view }
            }
        };
        Ok(place.insert(opened))
    }

    /// Whether some shelf of a rank has to be read through its engine.
    pub(crate) fn cannot_map(&self, rank: usize) -> bool {
        self.opened[rank].as_flattened().iter().flatten().any(|opened| opened.view.is_none())
    }
}
