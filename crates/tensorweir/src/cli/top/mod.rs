//! `tensorweir top`: what this user's processes hold and move.

mod frame;
mod json;
mod text;

use std::time::Duration;

use console::Term;
use frame::{Frame, Sample};

use super::output::{self, Outcome};
use super::units;
use crate::monitor::survey_metrics;
use crate::{Error, ErrorKind};

/// The rates of the first frame are over this long, so that it comes at once.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);

const EXAMPLES: &str = "\
Examples:
  tensorweir top                              a live view; Ctrl-C ends it
  tensorweir top --once --pid 4242            one process, once
  tensorweir top --json --follow -i 5         a line of JSON every 5 s
  tensorweir top --prometheus > metrics.prom  for a textfile collector";

/// Watch the ledger and the traffic of every Tensorweir process of this user
///
/// On a terminal the view is live. Otherwise, and with --json, it is printed once unless --follow or
/// --count asks for more. The processes take no part in being watched.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Options {
    /// Print once, and in full
    #[arg(long, conflicts_with_all = ["count", "follow"])]
    once: bool,
    /// Stop after this many updates
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Go on updating where the output is not a terminal, or is JSON
    #[arg(short, long, conflicts_with = "count")]
    follow: bool,
    /// The time that rates are taken over [default: 1s, and 200ms for the first]
    #[arg(short, long, value_name = "TIME", value_parser = units::duration)]
    interval: Option<Duration>,
    /// Show only these processes; the totals of NICs are still over all
    #[arg(short, long, value_name = "PIDS", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Print once, as Prometheus text
    #[arg(long, conflicts_with_all = ["count", "follow", "interval"])]
    prometheus: bool,
}

/// Replaces the screen. No mode of the terminal is changed, so there is none to restore on Ctrl-C.
fn draw(terminal: &Term, mut lines: Vec<String>) -> Outcome {
    const HOME: &str = "\x1b[H";
    const CLEAR_TO_LINE_END: &str = "\x1b[K";
    const CLEAR_BELOW: &str = "\x1b[J";
    let (height, width) = terminal.size();
    // Writing to the last row would scroll, and to the last column would wrap.
    let (height, width) = (usize::from(height).max(2) - 1, usize::from(width).max(2) - 1);
    if lines.len() > height {
        let hidden = lines.split_off(height - 1).len();
        lines.push(format!("({hidden} more lines; --pid shows fewer processes, and --once all)"));
    }
    let fit =
        |line: &String| format!("{}{CLEAR_TO_LINE_END}\n", console::truncate_str(line, width, ">"));
    output::write(&format!("{HOME}{}{CLEAR_BELOW}", lines.iter().map(fit).collect::<String>()))
}

pub(super) fn run(options: &Options, json: bool) -> Outcome {
    if json && options.prometheus {
        return Err(Error::invalid("--prometheus cannot be used with --json").into());
    }
    let mut before = Sample::take(&options.pid)?;
    if let Some(pid) = options.pid.iter().find(|&&pid| !before.has(pid)) {
        let message = format_args!("pid {pid} is not a process of this user that uses Tensorweir");
        return Err(Error::new(ErrorKind::Access, message).into());
    }
    if options.prometheus {
        return output::write(&survey_metrics(&before.survey)?);
    }
    let terminal = Term::stdout();
    let is_live = terminal.is_term() && !console::is_dumb() && !json && !options.once;
    let frames = options.count.unwrap_or(if is_live || options.follow { u64::MAX } else { 1 });
    for number in 0..frames {
        let usual = if number == 0 { FIRST_INTERVAL } else { Duration::from_secs(1) };
        std::thread::sleep(options.interval.unwrap_or(usual));
        let now = Sample::take(&options.pid)?;
        let frame = Frame { before: &before, now: &now };
        match (json, is_live) {
            (true, _) => output::json(&json::of(&frame))?,
            (_, true) => draw(&terminal, text::of(&frame))?,
            _ if number == 0 => output::line(&text::of(&frame).join("\n"))?,
            _ => output::line(&format!("\n{}", text::of(&frame).join("\n")))?,
        }
        before = now;
    }
    Ok(())
}
