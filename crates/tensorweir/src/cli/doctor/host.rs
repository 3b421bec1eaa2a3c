//! What the kernel gives this process: memory, huge pages, locked pages and descriptors.

use std::fs::{self, File};

use rustix::process::{Resource, getrlimit};
use serde_json::json;
use tensorweir_memory::Count;
use tensorweir_memory::settings::HUGE_PAGES;
use tensorweir_transfer::{TIGHT_LOCK_BYTES, lock_limit};

use super::report::{Finding, Report};
use crate::cli::output::{self, Outcome};
use crate::{Bytes, Device, Memory};

/// The least that gets huge pages of any size, and more than the usual `ulimit -l`.
const TRIAL: Bytes = Bytes(16 << 20);
/// Enough for an engine with some hundred peers, beside a framework's own files.
const WANTED_DESCRIPTORS: usize = 4096;
const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;

/// Returns whether the pool gets huge pages.
pub(super) fn check(report: &mut Report, has_nics: bool) -> Outcome<bool> {
    let available = Device::Cpu.free_bytes()?;
    report.add("system", system(available))?;
    report.add("descriptors", descriptors())?;
    let memory = match Device::Cpu.allocate(TRIAL.0 as usize, "tensorweir doctor") {
        Ok(memory) => memory,
        Err(error) => {
            let remedy =
                "raise the limit that it names, or free memory; the pool needs memfd_create";
            return report.add("pool", Finding::problem(error, remedy)).map(|()| false);
        }
    };
    let is_huge = memory.page_bytes() > rustix::param::page_size();
    report.add("huge pages", huge_pages(&memory, is_huge))?;
    report.add("memlock", memlock(&memory, available, has_nics))?;
    Ok(is_huge)
}

fn system(available: u64) -> Finding {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (kernel, machine) = (kernel.trim(), std::env::consts::ARCH);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Finding::ok(format_args!(
        "Tensorweir {} on Linux {kernel}, {machine}, with {} and {} of memory available",
        env!("CARGO_PKG_VERSION"),
        output::counted(cores, "core", "s"),
        Bytes(available)
    ))
    .with(json!({ "kernel": kernel, "cores": cores, "available_bytes": available }))
}

fn huge_pages(memory: &Memory, is_huge: bool) -> Finding {
    let page = Bytes(memory.page_bytes() as u64);
    let system = memory.slab().and_then(|(slab, _)| rustix::fs::fstatfs(&*slab).ok());
    let is_reserved = system.is_some_and(|system| system.f_type as u32 == HUGETLBFS_MAGIC);
    let warnings = output::take_warnings();
    let finding = if is_huge {
        let kind = if is_reserved { "reserved" } else { "transparent" };
        Finding::ok(format_args!("{TRIAL} of the pool was put on {kind} pages of {page}"))
    } else if HUGE_PAGES.get().is_ok_and(|on| on == 0) {
        Finding::note(format_args!("TENSORWEIR_HUGE_PAGES keeps the pool on pages of {page}"))
    } else {
        // The pool's own warning starts with the cause.
        let cause = warnings.first().and_then(|warning| warning.split(". ").next());
        Finding::warning(
            format_args!(
                "{}\ncopies are slower, and a NIC needs a translation entry for every {page}",
                cause.unwrap_or("the pool is on small pages")
            ),
            "reserve some with `sysctl vm.nr_hugepages=N`, or allow transparent ones (Linux 6.1, \
             shmem_enabled not `deny`, no PR_SET_THP_DISABLE)",
        )
    };
    finding.with(json!({ "obtained": is_huge, "reserved": is_reserved, "page_bytes": page.0 }))
}

/// Only RDMA counts against the limit; a GPU's driver pins memory without asking it.
fn memlock(memory: &Memory, available: u64, has_nics: bool) -> Finding {
    let (limit, locked) = (lock_limit(), memory.try_locking());
    let bound =
        limit.map_or("there is no limit".into(), |it| format!("the limit is {}", Bytes(it)));
    let mut seen = match &locked {
        Ok(()) => format!("{bound}, and {TRIAL} was locked"),
        Err(cause) => format!("{bound}, and locking {TRIAL} failed: {cause}"),
    };
    let finding = if locked.is_ok() && limit.is_none_or(|limit| limit >= available) {
        Finding::ok(seen)
    } else if has_nics {
        seen += "\nRDMA stages the tensors that do not fit, which is slower";
        if limit.is_some_and(|limit| limit < TIGHT_LOCK_BYTES) {
            seen += ", and keeps its queues short";
        }
        Finding::warning(
            seen,
            "`ulimit -l unlimited`; LimitMEMLOCK=infinity for systemd, --ulimit memlock=-1 for \
             Docker, or the capability IPC_LOCK",
        )
    } else {
        Finding::note(seen + "; that matters only to RDMA")
    };
    finding.with(json!({ "limit_bytes": limit, "locked": locked.is_ok() }))
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile);
    let files: Vec<_> = (0..WANTED_DESCRIPTORS).map_while(|_| File::open("/proc").ok()).collect();
    let opened = files.len();
    drop(files);
    let show = |limit: Option<u64>| limit.map_or("none".to_owned(), |it| Count(it).to_string());
    let seen =
        format!("{} were opened; the limit is {}", Count(opened as u64), show(limit.current));
    // A few are open already.
    let finding = if opened + 64 >= WANTED_DESCRIPTORS {
        Finding::ok(seen)
    } else {
        let remedy = match limit.maximum.unwrap_or(u64::MAX).min(65_536) {
            most if most >= WANTED_DESCRIPTORS as u64 => format!("`ulimit -n {most}`"),
            _ => "raise the hard limit: LimitNOFILE=65536 for systemd, --ulimit nofile=65536 for \
                  Docker, or /etc/security/limits.conf"
                .to_owned(),
        };
        let seen = format!("only {seen}\nevery connection and every slab of the pool needs some");
        Finding::warning(seen, remedy)
    };
    finding.with(json!({ "opened": opened, "limit": limit.current, "hard_limit": limit.maximum }))
}
