//! The command `tensorweir`.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let called = arguments.next().unwrap_or_default();
    let program = std::env::current_exe().map_or(called, Into::into);
    tensorweir::cli::run(&[program], arguments).into()
}
