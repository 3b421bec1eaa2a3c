//! Process-wide settings: one typed table, set by a call or by `TENSORWEIR_<NAME>`.
//!
//! A call wins over the environment, which is read when a setting is first used. Values are
//! atomics, so a forked child keeps them whatever its parent was doing.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::ledger::Resource;
use crate::{Error, Result, parse_size, status, system};

const UNSET: u64 = u64::MAX;

/// The value of a limit that is not in force.
pub(crate) const NO_LIMIT: u64 = u64::MAX - 1;

#[derive(Debug)]
enum Kind {
    Flag,
    Number(RangeInclusive<u64>),
    /// A number, or a word that stands for one outside the range.
    Named(RangeInclusive<u64>, &'static [(&'static str, u64)]),
    Watermarks,
    Limit,
}

/// One row of the table.
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    kind: Kind,
    default: fn() -> u64,
    value: AtomicU64,
}

/// Whether new pool memory is put on huge pages.
pub static HUGE_PAGES: Setting = Setting::new("huge_pages", Kind::Flag, || 1);

/// How long a wholly free slab is kept for reuse before it goes back to the system.
pub(crate) static POOL_KEEP_MS: Setting =
    Setting::new("pool_keep_ms", Kind::Number(0..=86_400_000), || 2_000);

/// How many worker threads copy in the background.
pub static COPY_THREADS: Setting = Setting::new("copy_threads", Kind::Number(1..=256), || {
    (system::cores() as u64 / 2).clamp(2, 8)
});

/// How many TCP connections to one peer share a large transfer.
pub static TCP_STREAMS: Setting =
    Setting::new("tcp_streams", Kind::Number(1..=16), || (system::cores() as u64 / 4).clamp(2, 4));

/// The value of [`POLLERS`] that gives each NIC its own.
pub const PER_NIC: u64 = 0;

/// How many threads poll RDMA completion queues.
pub static POLLERS: Setting = Setting::new(
    "pollers",
    Kind::Named(1..=256, &[("per_nic", PER_NIC), ("per_process", 1)]),
    || PER_NIC,
);

/// How many queue pairs share a completion queue, if the NIC allows a queue that long.
pub static QUEUE_PAIRS_PER_CQ: Setting =
    Setting::new("queue_pairs_per_cq", Kind::Number(1..=4096), || 64);

/// The row of each port's table of GIDs to use. A value that is no row has one chosen.
pub static GID_INDEX: Setting =
    Setting::new("gid_index", Kind::Named(0..=255, &[("auto", 256)]), || 256);

/// The traffic class of RDMA packets.
pub static TRAFFIC_CLASS: Setting = Setting::new("traffic_class", Kind::Number(0..=255), || 0);

/// The service level of RDMA packets.
pub static SERVICE_LEVEL: Setting = Setting::new("service_level", Kind::Number(0..=15), || 0);

/// Whether peers get memory windows where a NIC has them, and not a registration for each handle.
pub static MEMORY_WINDOWS: Setting = Setting::new("memory_windows", Kind::Flag, || 1);

/// The bounds of every cache's watermark, unless it has its own. Read it with [`Watermarks::get`].
static WATERMARKS: Setting =
    Setting::new("watermarks", Kind::Watermarks, || Watermarks { lower: 80, upper: 95 }.pack());

/// The range in which a cache moves its watermark, in percent of its budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermarks {
    lower: u8,
    upper: u8,
}

impl Watermarks {
    /// Refuses bounds that are reversed, or not from 1 to 100.
    pub fn new(lower: u8, upper: u8) -> Result<Self> {
        format!("({lower}, {upper})").parse()
    }

    /// The process-wide setting.
    pub fn get() -> Result<Self> {
        WATERMARKS.get().map(Self::unpack)
    }

    /// Where stalls stop lowering it.
    pub fn lower(self) -> u8 {
        self.lower
    }

    /// Where it starts.
    pub fn upper(self) -> u8 {
        self.upper
    }

    fn pack(self) -> u64 {
        u64::from(self.lower) << 8 | u64::from(self.upper)
    }

    fn unpack(value: u64) -> Self {
        Self { lower: (value >> 8) as u8, upper: value as u8 }
    }

    fn read(text: &str) -> Option<Self> {
        let (lower, upper) = text.trim_matches(['(', ')', '[', ']']).split_once(',')?;
        let percent = |word: &str| {
            let number: f64 = word.trim().trim_end_matches('%').parse().ok()?;
            (number.fract() == 0.0 && (1.0..=100.0).contains(&number)).then_some(number as u8)
        };
        let (lower, upper) = (percent(lower)?, percent(upper)?);
        (lower <= upper).then_some(Self { lower, upper })
    }
}

/// `80,95`, with or without brackets.
impl std::str::FromStr for Watermarks {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        WATERMARKS.parse("watermarks", text).map(Self::unpack)
    }
}

fn table() -> impl Iterator<Item = &'static Setting> {
    let limits = Resource::ALL.iter().map(|resource| resource.limit_setting());
    let rdma = [
        &POLLERS,
        &QUEUE_PAIRS_PER_CQ,
        &GID_INDEX,
        &TRAFFIC_CLASS,
        &SERVICE_LEVEL,
        &MEMORY_WINDOWS,
    ];
    [&HUGE_PAGES, &POOL_KEEP_MS, &COPY_THREADS, &TCP_STREAMS, &WATERMARKS]
        .into_iter()
        .chain(rdma)
        .chain(limits)
}

impl Setting {
    const fn new(name: &'static str, kind: Kind, default: fn() -> u64) -> Self {
        Self { name, kind, default, value: AtomicU64::new(UNSET) }
    }

    pub(crate) const fn limit(name: &'static str) -> Self {
        Self::new(name, Kind::Limit, || NO_LIMIT)
    }

    /// The value in force. Fails if it comes from an environment variable that is malformed.
    pub fn get(&self) -> Result<u64> {
        if self.value.load(Relaxed) == UNSET {
            let variable = self.variable();
            let value = match std::env::var_os(&variable).filter(|text| !text.is_empty()) {
                Some(text) => self.parse(&variable, &text.to_string_lossy())?,
                None => (self.default)(),
            };
            let _ = self.value.compare_exchange(UNSET, value, Relaxed, Relaxed);
        }
        Ok(self.value.load(Relaxed))
    }

    pub(crate) fn store(&self, value: u64) {
        self.value.store(value.min(NO_LIMIT), Relaxed);
        if matches!(self.kind, Kind::Limit) {
            status::update_limits();
        }
    }

    pub(crate) fn variable(&self) -> String {
        format!("TENSORWEIR_{}", self.name.to_uppercase())
    }

    fn parse(&self, source: &str, text: &str) -> Result<u64> {
        let word = text.trim().to_lowercase();
        let (value, expected) = match &self.kind {
            Kind::Flag => {
                let value = match word.as_str() {
                    "1" | "true" | "yes" | "on" => Some(1),
                    "0" | "false" | "no" | "off" => Some(0),
                    _ => None,
                };
                (value, "true or false (1 or 0)".to_owned())
            }
            Kind::Number(range) => (
                word.parse().ok().filter(|value| range.contains(value)),
                format!("a whole number from {} to {}", range.start(), range.end()),
            ),
            Kind::Watermarks => (
                Watermarks::read(&word).map(Watermarks::pack),
                "two whole percentages from 1 to 100, the lower first, such as (80, 95)".to_owned(),
            ),
            Kind::Named(range, names) => {
                let named = names.iter().find(|(name, _)| *name == word).map(|&(_, value)| value);
                let names: String = names.iter().map(|(name, _)| format!("{name}, ")).collect();
                (
                    named.or(word.parse().ok().filter(|value| range.contains(value))),
                    format!("{names}or a whole number from {} to {}", range.start(), range.end()),
                )
            }
            Kind::Limit => (
                if word == "none" { Some(NO_LIMIT) } else { parse_size(&word).ok() },
                "a size such as 4096 or \"6GiB\", or none".to_owned(),
            ),
        };
        let wrong = || Error::invalid(format_args!("{source} must be {expected}, not {text:?}"));
        value.map(|value| value.min(NO_LIMIT)).ok_or_else(wrong)
    }
}

/// Changes settings, each given by name and as it would be written in the environment.
/// If one is wrong, none changes.
pub fn configure<'a>(changes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<()> {
    let parse = |(name, text): (&str, &str)| {
        let unknown = || Error::unknown("setting", name, table().map(|setting| setting.name));
        let setting = table().find(|setting| setting.name == name).ok_or_else(unknown)?;
        Ok((setting, setting.parse(name, text)?))
    };
    for (setting, value) in changes.into_iter().map(parse).collect::<Result<Vec<_>>>()? {
        setting.store(value);
    }
    Ok(())
}

/// Reads every setting, so that a malformed variable fails a user's call and not a background thread.
pub fn check() -> Result<()> {
    table().try_for_each(|setting| setting.get().map(drop))
}

/// Every setting's variable, with what is wrong with it. A wrong one then has its default, so that a
/// diagnosis can go on.
pub fn forgive() -> Vec<(String, Option<Error>)> {
    let forgive = |setting: &Setting| {
        let wrong = setting.get().err().inspect(|_| setting.store((setting.default)()));
        (setting.variable(), wrong)
    };
    table().map(forgive).collect()
}
