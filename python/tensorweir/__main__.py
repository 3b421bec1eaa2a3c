"""The command `tensorweir`, which is the same Rust code as the binary of that name."""

import os
import signal
import sys

from ._native import run_command


def main() -> int:
    # The command has nothing to clean up, so Ctrl-C ends it at once, as it does the binary.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # As in the binary, a closed standard stream must not become one of our sockets or slabs.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    # A second process must import this very package, whatever its working folder holds.
    again = f"import sys; sys.path[:] = {sys.path!a}; from tensorweir.__main__ import main"
    return run_command([sys.executable, "-c", f"{again}; sys.exit(main())"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
