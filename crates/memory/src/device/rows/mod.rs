//! Kernels that gather and sum rows.
