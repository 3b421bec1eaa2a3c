"""`tensorweir bench`, on one host and between two network namespaces."""

import json
import mmap
import os
import re
import signal
import textwrap
from pathlib import Path

import pytest

from command import descriptor, inside, on_terminal, report, run, started
from harness import KIB, MIB, PATIENCE_S, eventually
from test_network import CALLER_IP, OWNER_IP, hosts  # noqa: F401

BRIEF = "--sizes", "4k", "--iterations", "20"
ENDLESS = "--sizes", "4k", "--duration", "1h"


def partner_of(bench):
    def children():
        return Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text().split()

    return int(eventually(children)[0])


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("words", "path"),
    [("", "shm"), ("--memory plain --blocks 3", "shm"), ("-t tcp --remote-memory plain", "tcp")],
)
def test_a_sweep_runs_between_two_processes(words, path):
    sweep = "--sizes", "1,", "4", "KiB..9k", "--iterations", "40", "--depth", "4", *words.split()
    with started("bench", "--json", *sweep) as bench:
        out, complaints = bench.communicate(timeout=PATIENCE_S)
    found = json.loads(out)
    assert (bench.returncode, complaints) == (0, "")
    assert found["server_pid"] != bench.pid
    assert has_ended(found["server_pid"])
    assert [(row["op"], row["size_bytes"]) for row in found["results"]] == [
        (op, size) for op in ("read", "write") for size in (1, 4 * KIB, 8 * KIB, 9 * KIB)
    ]
    for row in found["results"]:
        assert (row["paths"], row["transfers"], row["depth"]) == ([path], 40, 4)
        assert 0 < row["median_us"] <= row["p99_us"]
        moved = row["size_bytes"] * row["blocks"] * 40
        assert row["bytes_per_second"] * row["seconds"] == pytest.approx(moved)


@pytest.mark.parametrize("op", ["read", "write"])
def test_bytes_that_arrive_wrong_fail_it(op):
    def spoil():
        source[:64] = bytes(64)
        return bench.poll() is not None

    with started("bench", "--op", op, "--sizes", *["4k"] * 500, "--duration=50ms") as bench:
        bench.stdout.readline()
        with descriptor(partner_of(bench) if op == "read" else bench.pid, "slab").open(
            "r+b"
        ) as file:
            source = mmap.mmap(file.fileno(), 0)
        eventually(spoil)
        assert bench.returncode == 1
        assert re.match(f"error: {op} of 4 KiB: .*wrong bytes arrived", bench.stderr.read())
        assert "checked" not in bench.stdout.read()


def test_the_death_of_the_second_process_fails_it():
    with started("bench", *ENDLESS) as bench:
        bench.stdout.readline()
        os.kill(partner_of(bench), signal.SIGKILL)
        assert bench.wait(PATIENCE_S) == 1
        assert re.match(r"error: read of 4 KiB: .*pid \d+", bench.stderr.read())


def test_a_terminal_gets_a_bar_and_ctrl_c_ends_both_processes():
    with on_terminal("bench", *ENDLESS) as (bench, screen):
        assert re.search(r"\[.*\] 0/2", screen.until("read of 4 KiB"))
        partner = partner_of(bench)
        screen.press("\x03")
        assert bench.wait(PATIENCE_S) == -signal.SIGINT
        eventually(lambda: has_ended(partner))


def test_a_pipe_gets_a_plain_table():
    status, out, complaints = run("bench", *BRIEF)
    assert (status, complaints, "\x1b" in out) == (0, "", False)
    assert re.search(r"^write +4 KiB +[\d.]+ +[\d.]+ +16 +[\d,.]+ +[\d.]+ +shm$", out, re.MULTILINE)


def test_between_two_hosts_only_the_token_lets_a_client_in(hosts):  # noqa: F811
    there, nearby = hosts
    listen, client = ("bench", "--listen", f"{OWNER_IP}:7000"), {"prefix": inside(nearby)}
    with started(*listen, "--json", prefix=inside(there)) as earlier:
        stale = json.loads(earlier.stdout.readline())["token"]
    with started(*listen, prefix=inside(there)) as server:
        token = server.stdout.readline()
        status, out, complaint = run("bench", "--connect", stale, *BRIEF, **client)
        assert (status, out, stale in complaint) == (1, "", False)
        status, _, complaint = run("bench", "--connect", token[:-9], *BRIEF, **client)
        assert (status, "the token was cut" in complaint) == (2, True)

        pasted = "\r\n".join(textwrap.wrap(f"tensorweir bench --connect '{token.strip()}'", 60))
        found = report("bench", "--connect", "-", *BRIEF, typed=pasted, **client)
        assert [row["paths"] for row in found["results"]] == [["tcp"], ["tcp"]]
        assert (found["server_pid"], server.wait(PATIENCE_S)) == (server.pid, 0)
        assert re.search(f"{CALLER_IP}.*has finished", server.stderr.read())


def test_a_server_fails_with_its_client_unless_it_is_kept():
    def abandon(token):
        with started("bench", "--connect", token, *ENDLESS) as client:
            client.stdout.readline()

    with started("bench", "--listen", "127.0.0.1") as server:
        abandon(server.stdout.readline())
        assert server.wait(PATIENCE_S) == 1
        assert "was lost" in server.stderr.read()
    limit = {"TENSORWEIR_LIMIT_POOL_BYTES": str(4 * MIB)}
    with started("bench", "--listen", "127.0.0.1", "--keep", env=limit) as server:
        token = server.stdout.readline()
        abandon(token)
        status, _, complaint = run("bench", "--connect", token, "--sizes=8m", "--depth=1")
        assert status == 1
        assert re.match("error: the server: .*limit of 4 MiB", complaint)
        assert len(report("bench", "--connect", token, *BRIEF)["results"]) == 2
        assert server.poll() is None


def test_closed_standard_streams_are_not_taken_for_its_own_descriptors():
    closing = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    assert run("bench", "--sizes=4k", "--iterations=1", prefix=closing) == (0, "", "")
