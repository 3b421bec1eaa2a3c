//! [`Published`]: one trainer rank's weights, open to workers.

use std::fmt;
use std::sync::Arc;

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::{Error, Event, Result};
use tensorweir_transfer::{Engine, Region, RegionOptions, Tensors};

use crate::layout::Layout;
use crate::version::Board;
use crate::{Manifest, Update, Weight};

/// Weights that workers read in place. Change them only inside an [`update`](Self::update).
#[must_use = "dropping it closes it"]
pub struct Published {
    region: Region,
    manifest: Manifest,
    board: ForkGuard<Arc<Board>>,
}

impl Published {
    /// Publishes this rank's weights, which are of `version` now. Ranks need not call it together.
    pub fn new(engine: &Engine, weights: &[Weight], version: u64) -> Result<Self> {
        Self::after(engine, weights, version, [])
    }

    /// The same for weights that will be of `version` when these events have passed.
    pub fn after(
        engine: &Engine,
        weights: &[Weight],
        version: u64,
        events: impl IntoIterator<Item = Event>,
    ) -> Result<Self> {
        let ((layout, mut tensors), board) = (Layout::of(weights)?, Board::new()?);
        tensors.push(board.memory.clone().into());
        let region = engine.register(tensors, RegionOptions::read_only("published weights"))?;
        let manifest = Manifest::new(region.handle(), &layout.entries)?;
        board.begin(version)?.finish_after(events);
        Ok(Self { region, manifest, board: ForkGuard::new(board) })
    }

    /// What workers need.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The version of the last update that began.
    pub fn version(&self) -> Result<u64> {
        Ok(self.board()?.version())
    }

    /// Begins a change to `version`, as every rank must do. It waits for no worker: a pull that it
    /// overtakes starts again.
    pub fn update(&self, version: u64) -> Result<Update> {
        let board = self.board()?;
        Tensors::from(&self.region).check_open()?;
        board.begin(version)
    }

    fn board(&self) -> Result<&Arc<Board>> {
        self.board.get().ok_or_else(|| Error::forked("this publication"))
    }

    /// Keeps it open when dropped, until its engine closes.
    pub fn leave_open(self) -> Self {
        Self { region: self.region.leave_open(), ..self }
    }

    /// Fails every pull from it, and lets go of the weights.
    pub fn close(&self) -> Result<()> {
        self.region.close()
    }
}

impl fmt::Debug for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Published({:?})", self.manifest)
    }
}
