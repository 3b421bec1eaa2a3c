//! The row kernels on the host, written once over [`Lanes`]. `rows.cu` describes their arguments.
//!
//! A spread reads one row at a time, so it fetches the next one ahead. A sum reads several side by
//! side, which keeps the memory as busy without that.

use super::lanes::{BF16, F16, F32, LANES, Lanes};
use crate::Stores;
use crate::kernel::{self, Ahead};

const LINE_BYTES: usize = 64;

#[derive(Clone, Copy)]
struct Work<'a> {
    element: u8,
    row_bytes: usize,
    address_bits: usize,
    starts: &'a [u32],
    rows: &'a [u32],
    weights: &'a [f32],
    addresses: *const u64,
    marks: &'a [u32],
    to: usize,
    from: usize,
    products: *mut f32,
}

/// # Safety
/// `address` must be 0, or that of `len` items that outlive the result.
unsafe fn table<'a, T>(address: u64, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if address == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as _, len) } }
}

impl Work<'_> {
    /// # Safety
    /// The arguments must be a row kernel's, and their tables outlive the result.
    unsafe fn new(arguments: &[u64]) -> Self {
        let all: [u64; 13] = arguments.try_into().expect("these are a row kernel's arguments");
        let [element, row_bytes, bits, groups, starts, rows, weights, addresses, marks, ..] = all;
        let ([.., to, from, products], groups) = (all, groups as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let starts: &[u32] = table(starts, groups + 1);
            let links = (starts[groups] - starts[0]) as usize;
            Self {
                element: element as u8,
                row_bytes: row_bytes as usize,
                address_bits: bits as usize,
                starts,
                rows: table(rows, links),
                weights: table(weights, links),
                addresses: addresses as _,
                marks: table(marks, 2 * groups + 1),
                to: to as usize,
                from: from as usize,
                products: products as _,
            }
        }
    }

    fn groups(&self) -> usize {
        self.starts.len() - 1
    }

    fn links(&self, group: usize) -> std::ops::Range<usize> {
        let place = |group: usize| (self.starts[group] - self.starts[0]) as usize;
        place(group)..place(group + 1)
    }

    fn offset(&self, link: usize) -> usize {
        self.rows[link] as usize * self.row_bytes
    }

    fn weight(&self, link: usize) -> f32 {
        // Rounding relies on the low half of every NaN being zero.
        self.weights
            .get(link)
            .map_or(1.0, |&weight| if weight.is_nan() { f32::NAN } else { weight })
    }

    fn stores(&self, rows: usize) -> Stores {
        Stores::for_transfer((rows * self.row_bytes) as u64)
    }

    /// Whether vectors may be stored around the cache.
    fn streams(&self, stores: Stores) -> bool {
        stores == Stores::Streaming && self.address_bits.is_multiple_of(32)
    }

    /// Lists a group's rows with their weights, between its addends. Returns where the rows are.
    ///
    /// # Safety
    /// It must be the work of a sum.
    unsafe fn list_terms(&self, group: usize, terms: &mut Vec<Term>) -> std::ops::Range<usize> {
        let addends = |side: usize| match self.marks.get(2 * group + side..2 * group + side + 2) {
            Some(&[first, end]) => first as usize..end as usize,
            _ => 0..0,
        };
        // SAFETY: every mark is inside the addresses.
        let addend = |index| (unsafe { *self.addresses.add(index) } as usize, 1.0);
        terms.clear();
        terms.extend(addends(0).map(addend));
        let first = terms.len();
        terms.extend(
            self.links(group).map(|link| (self.from + self.offset(link), self.weight(link))),
        );
        let own = first..terms.len();
        terms.extend(addends(1).map(addend));
        own
    }
}

/// A row's address and its weight.
type Term = (usize, f32);

/// One step along a row: [`LANES`] elements, or the fewer that are left at its end.
#[derive(Clone, Copy)]
struct Step<L, const E: u8> {
    at: usize,
    len_bytes: usize,
    lanes: std::marker::PhantomData<L>,
}

/// Runs the body for each step of a row, in two copies so that whole steps have a constant length.
macro_rules! along {
    ($row_bytes:expr, $step:ident => $body:block) => {
        let (whole, mut at) = (Step::<L, E>::WHOLE_BYTES, 0);
        while at + whole <= $row_bytes {
            let $step = Step::<L, E> { at, len_bytes: whole, lanes: std::marker::PhantomData };
            $body
            at += whole;
        }
        if at < $row_bytes {
            let $step = Step::<L, E> { at, len_bytes: $row_bytes - at, lanes: std::marker::PhantomData };
            $body
        }
    };
}

/// Each method needs the instructions of `L`, and the address of a row that has this step.
impl<L: Lanes, const E: u8> Step<L, E> {
    const WHOLE_BYTES: usize = LANES * if E == F32 { 4 } else { 2 };

    #[inline(always)]
    unsafe fn load(self, row: usize) -> L {
        let from = (row + self.at) as *const u8;
        // SAFETY: the caller's promise; a short step is read through a buffer.
        unsafe {
            if self.len_bytes == Self::WHOLE_BYTES {
                return L::load::<E>(from);
            }
            let mut padded = [0; 4 * LANES];
            from.copy_to_nonoverlapping(padded.as_mut_ptr(), self.len_bytes);
            L::load::<E>(padded.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store(self, row: usize, values: L, streaming: bool) {
        let to = (row + self.at) as *mut u8;
        // SAFETY: the caller's promise; a short step is written through a buffer.
        unsafe {
            if self.len_bytes == Self::WHOLE_BYTES {
                return values.store::<E>(to, streaming);
            }
            let mut padded = [0; 4 * LANES];
            values.store::<E>(padded.as_mut_ptr(), false);
            to.copy_from_nonoverlapping(padded.as_ptr(), self.len_bytes);
        }
    }

    #[inline(always)]
    unsafe fn prefetch(self, row: usize) {
        for line in 0..Self::WHOLE_BYTES / LINE_BYTES {
            // SAFETY: the caller's promise.
            unsafe { L::prefetch(row + self.at + line * LINE_BYTES) };
        }
    }

    #[inline(always)]
    unsafe fn weigh_all(self, terms: &[Term]) -> L {
        // SAFETY: the caller's promise.
        unsafe {
            let mut total = L::splat(0.0);
            for &(row, weight) in terms {
                total = total.add(self.load(row).mul(L::splat(weight)));
            }
            total
        }
    }

    #[inline(always)]
    unsafe fn add_all(self, mut total: L, terms: &[Term]) -> L {
        for &(row, _) in terms {
            // SAFETY: the caller's promise.
            total = unsafe { total.add(self.load(row)) };
        }
        total
    }
}

/// # Safety
/// As for the kernel, on a processor that has the instructions of `L`.
#[inline(always)]
unsafe fn sum_as<L: Lanes, const E: u8>(work: Work<'_>) {
    let stores = work.stores(work.groups());
    let (streaming, mut terms) = (work.streams(stores), Vec::new());
    for group in 0..work.groups() {
        let to = work.to + group * work.row_bytes;
        // SAFETY: the caller's promise.
        unsafe {
            let own = work.list_terms(group, &mut terms);
            let (before, after, own) = (&terms[..own.start], &terms[own.end..], &terms[own]);
            if own.len() == terms.len() {
                along!(work.row_bytes, step => {
                    step.store(to, step.weigh_all(own), streaming);
                });
                continue;
            }
            along!(work.row_bytes, step => {
                let mut total = step.add_all(L::splat(0.0), before);
                if !own.is_empty() {
                    total = total.add(step.weigh_all(own).round::<E>());
                }
                step.store(to, step.add_all(total, after), streaming);
            });
        }
    }
    kernel::finish(stores);
}

/// # Safety
/// As for the kernel, on a processor that has the instructions of `L`.
#[inline(always)]
unsafe fn spread_as<L: Lanes, const E: u8>(work: Work<'_>) {
    // Its rows are about to be read, so they go through the cache up to a larger size.
    let stores = work.stores(work.rows.len() / 4);
    let (streaming, has_dots) = (work.streams(stores), !work.products.is_null());
    // SAFETY: the caller's promise.
    unsafe {
        let sources = std::slice::from_raw_parts(work.addresses, work.groups());
        for (group, &source) in sources.iter().enumerate() {
            let next_source = *sources.get(group + 1).unwrap_or(&source) as usize;
            let source = source as usize;
            for link in work.links(group) {
                let to = work.to + work.offset(link);
                if work.weights.is_empty() {
                    let next = Ahead { address: next_source };
                    kernel::copy(to as _, source as _, work.row_bytes, next, stores);
                } else {
                    let weight = L::splat(work.weight(link));
                    along!(work.row_bytes, step => {
                        step.prefetch(next_source);
                        step.store(to, step.load(source).mul(weight), streaming);
                    });
                }
                if has_dots {
                    let factor = work.from + work.offset(link);
                    let next_factor = work.from + work.offset((link + 1).min(work.rows.len() - 1));
                    let mut sums = L::splat(0.0);
                    along!(work.row_bytes, step => {
                        step.prefetch(next_factor);
                        sums = sums.add(step.load(source).mul(step.load(factor)));
                    });
                    let product = sums.values::<E>().iter().sum();
                    work.products.add(work.rows[link] as usize).write_unaligned(product);
                }
            }
        }
    }
    kernel::finish(stores);
}

/// # Safety
/// As for the kernel, on a processor that has the instructions of `L`.
#[inline(always)]
unsafe fn run<L: Lanes, const IS_SUM: bool>(work: Work<'_>) {
    // SAFETY: the caller's promise.
    unsafe {
        match (IS_SUM, work.element) {
            (true, BF16) => sum_as::<L, BF16>(work),
            (true, F16) => sum_as::<L, F16>(work),
            (true, _) => sum_as::<L, F32>(work),
            (false, BF16) => spread_as::<L, BF16>(work),
            (false, F16) => spread_as::<L, F16>(work),
            (false, _) => spread_as::<L, F32>(work),
        }
    }
}

/// # Safety
/// As for the kernel.
unsafe fn run_fastest<const IS_SUM: bool>(arguments: &[u64]) {
    // SAFETY: the caller's promise.
    let work = unsafe { Work::new(arguments) };
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        unsafe fn with_avx2<const IS_SUM: bool>(work: Work<'_>) {
            // SAFETY: the caller's promise.
            unsafe { run::<super::lanes::x86::Avx2, IS_SUM>(work) }
        }
        // SAFETY: the instructions are present; the rest is the caller's promise.
        return unsafe { with_avx2::<IS_SUM>(work) };
    }
    // SAFETY: the caller's promise.
    unsafe { run::<[f32; LANES], IS_SUM>(work) }
}

/// # Safety
/// As for the kernel in `rows.cu`.
pub(super) unsafe fn spread(arguments: &[u64]) {
    // SAFETY: the caller's promise.
    unsafe { run_fastest::<false>(arguments) }
}

/// # Safety
/// As for the kernel in `rows.cu`.
pub(super) unsafe fn sum(arguments: &[u64]) {
    // SAFETY: the caller's promise.
    unsafe { run_fastest::<true>(arguments) }
}
