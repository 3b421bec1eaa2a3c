//! The poller's accounting in a simulation, and the NIC's own checks on real verbs.

mod keys;
mod simulation;
