//! What a cache has done.

use pyo3::prelude::*;
use tensorweir::Bytes;
use tensorweir::residency::Stats;

/// What a cache has done so far.
#[pyclass(frozen, get_all, module = "tensorweir")]
pub(super) struct CacheStats {
    hits: u64,
    misses: u64,
    prefetches: u64,
    bytes_in: u64,
    bytes_out: u64,
    used_bytes: u64,
    peak_bytes: u64,
    pinned_bytes: u64,
    stalls: u64,
    stall_seconds: f64,
    watermark: u8,
    host: Option<Py<CacheStats>>,
}

impl CacheStats {
    pub(super) fn new(py: Python<'_>, stats: Stats) -> PyResult<Self> {
        Ok(Self {
            hits: stats.hits,
            misses: stats.misses,
            prefetches: stats.prefetches,
            bytes_in: stats.bytes_in,
            bytes_out: stats.bytes_out,
            used_bytes: stats.used_bytes,
            peak_bytes: stats.peak_bytes,
            pinned_bytes: stats.pinned_bytes,
            stalls: stats.stalls,
            stall_seconds: stats.stall_time.as_secs_f64(),
            watermark: stats.watermark,
            host: stats.host.map(|host| Py::new(py, Self::new(py, *host)?)).transpose()?,
        })
    }
}

#[pymethods]
impl CacheStats {
    fn __repr__(&self) -> String {
        let Self { hits, misses, prefetches, stalls, stall_seconds, watermark, .. } = self;
        let [into, out, peak] = [self.bytes_in, self.bytes_out, self.peak_bytes].map(Bytes);
        let host = self.host.as_ref().map(|host| format!(", host: {}", host.get().__repr__()));
        format!(
            "CacheStats({hits} hits, {misses} misses, {prefetches} prefetches, {into} in, {out} out, \
             peak {peak}, {stalls} stalls, waited {stall_seconds:.3} s, watermark {watermark}%{})",
            host.unwrap_or_default()
        )
    }
}
