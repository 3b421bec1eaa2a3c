"""Times each feature through each interface on untuned inputs, and ranks the results, worst first.

The distance is our cost over a rival's in the same run: the faster peer, a physical limit, or the
same work at a smaller size, scaled up. The status is 1 if a peer is faster anywhere.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from processes import isolate
from surveys import Finding, actors, caches, exchanges, pulls, reads, startup
from surveys.readers import RUST_READER

SURVEYS = (startup, reads, pulls, actors, exchanges, caches)
TITLES = {"peer": "Beside peers", "limit": "Beside limits", "growth": "Growth"}


def build_rust_reader() -> str:
    command = (
        "cargo bench --no-run -p tensorweir --bench reader --message-format json-render-diagnostics"
    )
    output = subprocess.check_output(command.split(), cwd=Path(__file__).parent)
    built = map(json.loads, output.splitlines())
    return next(it["executable"] for it in built if it.get("target", {}).get("name") == "reader")


def row(finding: Finding) -> str:
    scale, unit = (1e3, "ms") if finding.unit == "s" else (1, finding.unit)
    ours, theirs = (f"{it * scale:.4g} {unit}" for it in (finding.ours, finding.theirs))
    cells = f"{finding.distance:.2f}", finding.work, finding.interface, ours, finding.rival, theirs
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='only such work, as in "tcp.*Rust"')
    pattern = re.compile(parser.parse_args().pattern)
    if RUST_READER not in os.environ:
        os.environ[RUST_READER] = build_rust_reader()
    isolate()
    importlib.import_module("torch")  # Once, for all the processes that are forked from this one.
    findings = []
    for module in SURVEYS:
        for finding in module.survey(lambda name: bool(pattern.search(name))):
            print(row(finding), file=sys.stderr)
            findings.append(finding)
    findings.sort(key=lambda finding: -finding.distance)
    for kind, title in TITLES.items():
        print(f"\n## {title}\n\n| distance | work | interface | ours | rival | theirs |")
        print("|---" * 6 + "|", *(row(it) for it in findings if it.kind == kind), sep="\n")
    sys.exit(any(it.kind == "peer" and it.distance > 1 for it in findings))


if __name__ == "__main__":
    main()
