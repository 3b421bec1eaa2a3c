//! `tensorweir doctor`: tries what a job would need, and says how to mend what fails.

mod gpus;
mod host;
mod nics;
mod paths;
mod report;
mod settings;

use std::ffi::OsString;

use report::{Report, Status};

use super::output::{Outcome, Progress, Stop};

/// Find out what this machine offers and what will hurt, each with its remedy
///
/// It allocates huge pages, locks memory, opens descriptors, NICs and GPUs, and moves checked bytes to
/// and from a second process on each path. Run it where the job runs: in its container, as its user,
/// with its environment.
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 1 if there is a problem, and 0 if there are at most warnings."
)]
pub(super) struct Options {
    /// Exit with 1 for a warning too
    #[arg(long)]
    strict: bool,
}

pub(super) fn run(program: &[OsString], options: &Options, json: bool) -> Outcome {
    let (report, progress) = (&mut Report::new(json), Progress::new(5));
    let wrong = progress.step("settings".into(), || settings::check(report))?;
    let ports = progress.step("NICs".into(), tensorweir_transfer::survey_ports);
    let (has_huge_pages, ports) = progress.step("memory".into(), || -> Outcome<_> {
        Ok((host::check(report, !ports.is_empty())?, nics::check(report, ports)?))
    })?;
    let gpus = progress.step("GPUs".into(), || gpus::check(report))?;
    let machine = paths::Machine { wrong_variables: wrong, has_huge_pages, ports, gpus };
    progress.step("paths".into(), || paths::check(report, program, &machine))?;
    drop(progress);
    let failing = if options.strict { Status::Warning } else { Status::Problem };
    if report.finish()? >= failing { Err(Stop::Reported) } else { Ok(()) }
}
