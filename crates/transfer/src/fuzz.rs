//! What the fuzz targets of every crate share, and the one for handles. No target dials anything.

use std::sync::Arc;

use tensorweir_memory::Result;

use crate::checksum;
use crate::handle::{Layout, Ticket};
use crate::plan::Plan;
pub use crate::protocol::tests::fuzz::SESSION;
use crate::protocol::tests::{filled, origin};
use crate::{Blocks, Handle, Op, Spans, Tensors};

/// A parser, with what is done to its result.
pub struct Target {
    /// Panics at a fault, and gives `None` if the input was refused.
    pub run: fn(&[u8]) -> Option<()>,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Panics unless every seed is accepted, and none is a fault when it is cut short.
    pub fn check_seeds(&self) {
        for (index, seed) in (self.seeds)().iter().enumerate() {
            assert!((self.run)(seed).is_some(), "seed {index} was refused");
            (0..seed.len()).step_by(7).for_each(|len| _ = (self.run)(&seed[..len]));
        }
    }
}

/// The value as every format of ours encodes it.
pub fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

/// The bytes with their last ones made a right checksum, so that damage reaches the parser.
pub fn resealed(bytes: &[u8]) -> Vec<u8> {
    checksum::append(bytes[..bytes.len().saturating_sub(checksum::BYTES)].to_vec())
}

/// A handle of these tensors, from an engine that does not exist.
pub fn handle_of(tensors: impl Into<Tensors>) -> Handle {
    let ticket = Ticket { grant: 7, part: None, writable: true, key: [7; 32] };
    let layout = Layout::of(&tensors.into()).expect("they are within the limits");
    Handle::new(origin(), ticket, Arc::new(layout))
}

/// Checks a batch as an engine would, and gives the bytes that it would move.
pub fn plan(ops: Vec<Op>) -> Result<u64> {
    Plan::new(ops).map(|plan| plan.len_bytes)
}

/// A handle, and plans with it.
pub const HANDLE: Target = Target { run: handle, seeds: handles };

fn handles() -> Vec<Vec<u8>> {
    let list = |lens: &[usize]| handle_of(filled(lens, 0));
    let part = list(&[64, 8]).get(0).expect("it has two");
    [list(&[]), list(&[64, 0, 64]), part].iter().map(Handle::to_bytes).collect()
}

fn handle(input: &[u8]) -> Option<()> {
    let handle = Handle::from_bytes(&resealed(input)).ok()?;
    let again = Handle::from_bytes(&handle.to_bytes()).expect("it was accepted before");
    assert!(again == handle && again.shape() == handle.shape());
    assert!(!format!("{handle:?}").contains(char::is_control));
    let part_bytes = |index| handle.get(index).expect("it has that many").len_bytes();
    let total_bytes = (0..handle.len()).map(part_bytes).fold(0, u64::saturating_add);
    assert!(total_bytes == handle.len_bytes() && handle.get(handle.len()).is_none());

    let local = filled(&vec![64; handle.len()], 0);
    let smallest = (0..handle.len()).map(part_bytes).min().unwrap_or(u64::MAX);
    let blocks = Blocks::new(8, [0, smallest / 16], [1, 0]).expect("the lists agree");
    let spans = Spans::new([smallest.saturating_sub(3)], [9], [4]).expect("the lists agree");
    for op in [Op::read(&handle, local.clone()), Op::write(&handle, local)] {
        assert!(plan(vec![op.clone()]).ok().is_none_or(|len_bytes| len_bytes == total_bytes));
        let scattered = op.clone().select(blocks.clone());
        let twice = plan(vec![scattered.clone(), scattered.clone()]);
        assert!(handle.is_empty() || twice.is_err());
        assert!(plan(vec![scattered]).is_err() || smallest >= 8);
        assert!(plan(vec![op.select(spans.clone())]).is_err() || handle.is_empty());
    }
    Some(())
}

#[test]
fn the_seeds_are_accepted() {
    [HANDLE, SESSION].iter().for_each(Target::check_seeds);
}
