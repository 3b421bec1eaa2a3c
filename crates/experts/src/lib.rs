//! Tensorweir's expert exchanges. Programs use this through the `tensorweir` crate.

#![forbid(unsafe_code)]
