//! Expert parallelism: tokens go to the ranks that hold their experts, and come back summed.
//!
//! A model has one [`Scope`], and each of its layers an [`Exchange`]. Layers of one [`Geometry`]
//! share a buffer. Programs use this through the `tensorweir` crate, as `tensorweir::experts`.
//!
//! ```
//! use tensorweir_experts::{Geometry, Scope, ScopeOptions};
//! use tensorweir_transfer::{DType, Tensor};
//!
//! # fn main() -> tensorweir_memory::Result<()> {
//! // With more ranks than one, this returns the bytes of them all, in order.
//! let all_gather = |own: &[u8]| Ok(vec![own.to_vec()]);
//! let scope = Scope::new(all_gather, ScopeOptions::default())?;
//! let exchange = scope.exchange(Geometry::new(8, 2, 64, DType::BF16))?;
//!
//! let x = Tensor::zeros([3, 64], DType::BF16, "x")?;
//! let ids = Tensor::zeros([3, 2], DType::I64, "ids")?;
//! let weights = Tensor::zeros([3, 2], DType::F32, "weights")?;
//! let routed = exchange.dispatch(&x, &ids, &weights)?;
//! assert_eq!(routed.route.counts(), [6, 0, 0, 0, 0, 0, 0, 0]);
//!
//! let y = exchange.combine(&routed.tokens, &routed.route)?;
//! assert_eq!(y.shape(), [3, 64]);
//! # Ok(())
//! # }
//! ```

// call -> route (which rows go where) -> round -> buffer    (rows: mapped, or read by the engine)
//                                              -> group     (posts: a board, or notifications)

mod buffer;
mod call;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod geometry;
mod group;
mod numbers;
mod patience;
mod post;
mod round;
mod route;
mod scope;

pub use call::{Allocate, Call, Returned, Routed, Spread};
pub use geometry::{Geometry, MAX_EXPERTS, MAX_HIDDEN, MAX_SLOTS, MAX_TOP_K};
pub use post::Needs;
pub use route::Route;
pub use scope::{Exchange, Scope, ScopeOptions};
