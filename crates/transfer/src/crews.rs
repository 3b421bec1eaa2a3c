//! The threads for drivers' slow calls. Each does its tasks in order.
//!
//! A link gives them at most its window of asks, and one task for each leg in flight.

use tensorweir_memory::Crew;

/// Makes and destroys queue pairs, each of which takes about a millisecond.
pub(crate) static CONTROL: Crew = Crew::new("tw-rdma", 1);
/// Connects them, for which the kernel looks for the next hop for up to a second.
pub(crate) static ROUTING: Crew = Crew::new("tw-route", 1);
/// Registers, pins and maps memory, which can take seconds.
pub(crate) static REGISTERING: Crew = Crew::new("tw-register", 1);
