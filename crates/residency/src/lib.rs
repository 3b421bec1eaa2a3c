//! Tensorweir's cache, which evicts ahead of need. Programs use this through the `tensorweir` crate.

#![forbid(unsafe_code)]
