//! Weight sync: trainers publish their named tensors, and workers pull the parts that they need.
//!
//! Either side may be sharded, each in its own way. A pull yields one version whole, or fails.
//! Trainers never wait for workers.
//!
//! ```
//! use tensorweir_transfer::{DType, Engine, Tensor};
//! use tensorweir_weights::{Placement, Published, PullOptions, Puller, Weight};
//!
//! # fn main() -> tensorweir_memory::Result<()> {
//! let (trainer, matrix) = (Engine::new()?, Tensor::zeros([8, 4], DType::U8, "weights")?);
//! let published = Published::new(&trainer, &[Weight::new("w", &matrix)], 0)?;
//! let update = published.update(1)?;
//! matrix.memory().fill(7);
//! update.finish();
//!
//! // Usually in another process, which gets the manifest as bytes. It wants two of the columns.
//! let (worker, columns) = (Engine::new()?, Tensor::zeros([8, 2], DType::U8, "weights")?);
//! let puller = Puller::new([published.manifest().clone()])?;
//! let wanted = Weight::new("w", &columns).placed(Placement::at([0, 2]));
//! assert_eq!(puller.pull(&worker, &[wanted], PullOptions::default())?.wait()?, 1);
//! assert_eq!(columns.memory().to_vec(), [7; 16]);
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod layout;
mod manifest;
mod placement;
mod plan;
mod publish;
mod pull;
mod version;

pub use layout::Weight;
pub use manifest::{MAX_MANIFEST_BYTES, Manifest};
pub use placement::{Placement, Shard};
pub use publish::Published;
pub use pull::{Pull, PullOptions, Puller};
pub use version::Update;
