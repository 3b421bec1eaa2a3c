//! The command `tensorweir`, for the binary and for the wheel's script alike.

mod bench;
mod doctor;
mod output;
mod top;
mod units;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use output::Stop;

use crate::ErrorKind;

const FAILED: u8 = 1;
const MISUSED: u8 = 2;
/// What a shell reports for a program that SIGPIPE ended.
const PIPE_CLOSED: u8 = 141;

/// Checks, measures and watches Tensorweir on this machine
#[derive(Parser)]
#[command(name = "tensorweir", bin_name = "tensorweir", version)]
#[command(after_help = "Exit status: 0 if all went well, 1 if not, 2 for wrong arguments.")]
struct Arguments {
    /// Print JSON instead of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Options),
    Bench(Box<bench::Options>),
    Top(top::Options),
}

/// Runs the command with these arguments, which do not include its name, and returns its exit status.
///
/// `program` is the command line that starts the command again, for when it needs a second process.
/// The command takes over the process's warnings. It holds nothing that needs cleaning up, so Ctrl-C
/// may simply end the process.
pub fn run(program: &[OsString], arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    tensorweir_memory::divert_warnings(output::warn);
    let words = [OsString::new()].into_iter().chain(arguments.into_iter().map(Into::into));
    let outcome = match Arguments::try_parse_from(words) {
        Ok(Arguments { json, command }) => match command {
            Command::Doctor(options) => doctor::run(program, &options, json),
            Command::Bench(options) => bench::run(program, &options, json),
            Command::Top(options) => top::run(&options, json),
        },
        Err(misuse) if misuse.use_stderr() => {
            // It repeats the arguments, which clap would pass to a terminal as they are.
            output::tell(&misuse.render().to_string());
            return MISUSED;
        }
        Err(help) => help.print().map_err(Stop::from),
    };
    match outcome {
        Ok(()) => 0,
        Err(Stop::Reported) => FAILED,
        Err(Stop::PipeClosed) => PIPE_CLOSED,
        Err(Stop::Failed(error)) => {
            output::tell(&format!("error: {error}"));
            if error.kind() == ErrorKind::Invalid { MISUSED } else { FAILED }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_options_are_consistent() {
        super::Arguments::command().debug_assert();
    }
}
