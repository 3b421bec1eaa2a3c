//! Ledgers and counters in Prometheus's text format.

use prometheus::core::{AtomicU64, GenericCounterVec, GenericGaugeVec};
use prometheus::{Opts, Registry, TextEncoder};

use super::printable;
use super::survey::Survey;
use crate::{Counters, Error, ErrorKind, Result, Role, Usage, counters, usage};

type Gauge = GenericGaugeVec<AtomicU64>;
type Counter = GenericCounterVec<AtomicU64>;
type Encoded<T> = prometheus::Result<T>;

/// This process's ledger and counters, as Prometheus text.
pub fn metrics() -> Result<String> {
    let (usage, counters) = (usage()?, counters());
    encode(|registry| Families::new(registry, &[])?.add(&[], &usage, &counters))
}

/// The same for every process of this user, labelled by `pid`, and the totals of each NIC.
pub fn host_metrics() -> Result<String> {
    survey_metrics(&Survey::take()?)
}

pub(crate) fn survey_metrics(survey: &Survey) -> Result<String> {
    encode(|registry| {
        let families = Families::new(registry, &["pid"])?;
        let make = Maker { registry, common: &[] };
        let listed = make.gauge("process_info", "1 for each process.", &["pid", "name"])?;
        for seen in &survey.processes {
            let pid = seen.process.pid.to_string();
            listed.with_label_values(&[&pid, &label(&seen.process.name)]).set(1);
            families.add(&[&pid], &seen.usage, &seen.counters)?;
        }
        let labels = &["nic", "resource"];
        let used = make.gauge("nic_used", "What this user's processes hold of a NIC.", labels)?;
        let limit = make.gauge("nic_limit", "The lowest limit among them.", labels)?;
        for total in &survey.nics {
            let values = &[&label(&total.nic), total.resource.name()];
            used.with_label_values(values).set(total.used);
            total.limit.inspect(|&it| limit.with_label_values(values).set(it));
        }
        Ok(())
    })
}

fn encode(fill: impl FnOnce(&Registry) -> Encoded<()>) -> Result<String> {
    let registry = Registry::new();
    let text = fill(&registry).and_then(|()| TextEncoder.encode_to_string(&registry.gather()));
    text.map_err(|cause| Error::new(ErrorKind::System, format!("cannot encode metrics: {cause}")))
}

/// The format escapes a line feed, but no other control character.
fn label(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

/// Makes families whose labels start with some common ones.
struct Maker<'a> {
    registry: &'a Registry,
    common: &'a [&'a str],
}

impl Maker<'_> {
    fn family<F: prometheus::core::Collector + Clone + 'static>(
        &self,
        make: fn(Opts, &[&str]) -> Encoded<F>,
        (name, help, labels): (&str, &str, &[&str]),
    ) -> Encoded<F> {
        let options = Opts::new(name, help).namespace("tensorweir");
        let family = make(options, &[self.common, labels].concat())?;
        self.registry.register(Box::new(family.clone())).map(|()| family)
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Encoded<Gauge> {
        self.family(Gauge::new, (name, help, labels))
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Encoded<Counter> {
        self.family(Counter::new, (name, help, labels))
    }
}

/// What there is of each process.
struct Families {
    used: Gauge,
    peak: Gauge,
    limit: Gauge,
    held: Gauge,
    transfers: Counter,
    errors: Counter,
    cancelled: Counter,
    bytes: Counter,
}

impl Families {
    fn new(registry: &Registry, common: &[&str]) -> Encoded<Self> {
        let make = Maker { registry, common };
        let (account, holder) = (&["resource", "device"], &["resource", "device", "holder"]);
        let (lane, flow) = (&["role", "path"], &["role", "path", "direction"]);
        Ok(Self {
            used: make.gauge("resource_used", "What is held of a resource.", account)?,
            peak: make.gauge("resource_peak", "The most that was ever held.", account)?,
            limit: make.gauge("resource_limit", "The limit in force.", account)?,
            held: make.gauge("resource_held", "What the largest holders hold.", holder)?,
            transfers: make.counter(
                "transfers_total",
                "Transfers that succeeded; for an owner, requests.",
                lane,
            )?,
            errors: make.counter("errors_total", "Failures; for an owner, refusals.", lane)?,
            cancelled: make.counter("cancelled_total", "Transfers that were cancelled.", lane)?,
            bytes: make.counter("transferred_bytes_total", "Bytes that have arrived.", flow)?,
        })
    }

    fn add(&self, common: &[&str], usage: &Usage, counters: &Counters) -> Encoded<()> {
        /// Each is a series that a server must keep.
        const MAX_HOLDERS: usize = 16;
        for row in &usage.rows {
            let device = label(&row.device);
            let account = &[common, &[row.resource.name(), &device]].concat();
            self.used.get_metric_with_label_values(account)?.set(row.used);
            self.peak.get_metric_with_label_values(account)?.set(row.peak);
            if let Some(limit) = row.limit {
                self.limit.get_metric_with_label_values(account)?.set(limit);
            }
            for (holder, held) in row.holders.iter().take(MAX_HOLDERS) {
                let holder = label(holder);
                let values = [account, &[&holder[..]][..]].concat();
                self.held.get_metric_with_label_values(&values)?.add(*held);
            }
        }
        for row in &counters.rows {
            let lane = &[common, &[row.role.name(), row.path_name()]].concat();
            let count = |family: &Counter, more: &[&str], amount: u64| {
                let values = [lane, more].concat();
                family.get_metric_with_label_values(&values).map(|it| it.inc_by(amount))
            };
            count(&self.errors, &[], row.errors)?;
            if row.role == Role::Caller {
                count(&self.cancelled, &[], row.cancelled)?;
            }
            if row.path.is_some() {
                count(&self.transfers, &[], row.transfers)?;
                count(&self.bytes, &["read"], row.bytes_read)?;
                count(&self.bytes, &["write"], row.bytes_written)?;
            }
        }
        Ok(())
    }
}
