"""`tensorweir top`, watching real processes."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np

import tensorweir as tw
from command import descriptor, on_terminal, report, run, started
from harness import KIB, MAPPED, MIB, PATIENCE_S, RING, eventually, filled, here

AWKWARD = 'kv "cache"\n\x1b]0;owned\x07\x9b2J\u202e é'


def listed(*words, **options):
    frame = report("top", "--interval=1ms", *words, **options)
    return {process["pid"]: process for process in frame["processes"]}


def accounts(process):
    """As `own_accounts` gives them."""
    return {
        (row["resource"], row["device"]): (
            *(row["used"], row["peak"], row["limit"]),
            {holder["name"]: holder["held"] for holder in row["holders"]},
        )
        for row in process["ledger"]
    }


def own_accounts():
    rows = [row for row in tw.usage() if row.device != "any" or row.limit is not None]
    return {
        (row.resource, row.device): (row.used, row.peak, row.limit, row.holders) for row in rows
    }


def hold(name, nbytes=MIB):
    here.tensor = tw.empty(nbytes, "uint8", name=name)


def test_every_kind_of_process_is_shown_as_it_sees_itself(spawn, spawn_host):
    def use_pool():
        tw.configure(pool_keep_ms=600_000)
        hold("freed", 8 * MIB)
        hold(AWKWARD)
        tw.set_limit("pool_bytes", "1GiB")

    def use_cache():
        here.cache = tw.Cache(budget="8MiB")
        here.block = here.cache.put(filled(MIB))

    pool, cache, unused = spawn(env={"TENSORWEIR_LIMIT_QUEUE_PAIRS": "7"}), spawn(), spawn()
    elsewhere = spawn_host().open_engine(MAPPED)
    pool(use_pool)
    cache(use_cache)
    unused(lambda: (tw.set_limit("pool_bytes", 1), len(tw.counters()), len(tw.usage())))
    found = listed()
    for child in pool, cache, elsewhere:
        assert accounts(found[child.pid]) == child(own_accounts)
    assert accounts(found[pool.pid])["pool_bytes", "cpu"][3][AWKWARD] == MIB
    assert accounts(found[pool.pid])["queue_pairs", "any"][2] == 7
    assert accounts(found[cache.pid])["pool_bytes", "cpu"][0] > 0
    assert unused.pid not in found


def test_names_cannot_steer_a_terminal_in_any_format(spawn):
    child = spawn()
    child(hold, AWKWARD)
    child(lambda: Path("/proc/self/comm").write_text("\x1b[2J\n\x9b"))
    for form in "--once", "--json", "--prometheus":
        status, out, _ = run("top", form, "--pid", child.pid)
        assert status == 0
        assert "owned" in out
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", out)


def test_a_wrong_argument_cannot_steer_a_terminal():
    with on_terminal("top", "--pid", AWKWARD) as (top, screen):
        assert not re.search("[\\x07\\x1b\\x9b\\u202e]", screen.until("--help"))
        assert top.wait(PATIENCE_S) == 2


def test_a_board_that_is_damaged_cut_or_not_sealed_spoils_no_other(spawn):
    def fake(contents, is_sealed):
        fd = os.memfd_create("tensorweir-status", os.MFD_ALLOW_SEALING)
        os.write(fd, contents[:8] + os.getpid().to_bytes(8, sys.byteorder) + contents[16:])
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK if is_sealed else 0)

    sound, damaged, cut, unsealed = (spawn() for _ in range(4))
    sound(hold, "sound")
    good = descriptor(sound.pid, "status").read_bytes()
    words = np.random.default_rng(0).choice(np.array([0, 2, 2**64 - 2], "uint64"), len(good) // 8)
    damaged(fake, good[:16] + b"\xff" * 16 + words[4:].tobytes(), True)
    cut(fake, good[:4096], True)
    unsealed(fake, good, False)
    found = listed()
    assert accounts(found[sound.pid]) == sound(own_accounts)
    assert (found[cut.pid]["state"], unsealed.pid in found) == ("other version", False)
    for form in "--once", "--prometheus":
        assert run("top", form, "--pid", damaged.pid)[::2] == (0, "")


def test_rates_agree_with_the_totals_at_both_ends(spawn):
    def read():
        for _ in range(10):
            here.engine.read(handle, filled(64 * KIB)).wait()

    owner, caller = spawn().open_engine(RING), spawn().open_engine(RING)
    handle = owner.share(filled(64 * KIB))
    with started("top", "--json", "-f", "-i", "50ms", "-p", f"{owner.pid},{caller.pid}") as top:
        frames = [json.loads(top.stdout.readline())]
        caller(read)
        ended = time.time()
        while len(frames) < 3 or frames[-3]["unix_time"] < ended:
            frames.append(json.loads(top.stdout.readline()))
    for role in "caller", "owner":
        rows = [
            (row, frame["interval_seconds"])
            for frame in frames
            for process in frame["processes"]
            for row in process["counters"]
            if row["role"] == role
        ]
        moved = sum(row["per_second"]["bytes_read"] * seconds for row, seconds in rows)
        last, _ = rows[-1]
        assert (round(moved), last["bytes_read"], last["path"]) == (640 * KIB, 640 * KIB, "shm")
        assert last["per_second"]["bytes_read"] == 0


def test_watching_wakes_nobody_and_outlasts_the_stopped_and_the_dead(spawn):
    def switches():
        tasks = Path(f"/proc/{idle.pid}/task").iterdir()
        return [re.findall("ctxt_switches.*", (task / "status").read_text()) for task in tasks]

    def settled():
        before = switches()
        time.sleep(0.25)
        return before == switches() and before

    idle, stopped, dead = (spawn().open_engine(MAPPED) for _ in range(3))
    for child in idle, stopped, dead:
        child(hold, "weights")
    files = set(os.listdir("/dev/shm"))
    stopped.stop()
    dead.kill()
    before = eventually(settled)
    found = listed()
    assert switches() == before
    assert (found[idle.pid]["state"], found[stopped.pid]["state"]) == ("running", "stopped")
    assert accounts(found[stopped.pid])["pool_bytes", "cpu"][3]["weights"] == MIB
    assert dead.pid not in found
    assert not any("tensorweir" in name for name in set(os.listdir("/dev/shm")) - files)
    status, _, complaint = run("top", "--pid", dead.pid)
    assert (status, f"pid {dead.pid} is not" in complaint) == (1, True)


def test_a_forked_child_is_shown_with_its_own_ledger_and_only_once_it_has_one(child):
    def fork(work):
        ready, told = os.pipe()
        if (pid := os.fork()) == 0:
            work()
            os.write(told, b".")
            time.sleep(2 * PATIENCE_S)
            os._exit(0)
        os.read(ready, 1)
        return pid

    def start_keeping_descriptors():
        fd = int(descriptor(os.getpid(), "status").name)
        return subprocess.Popen(["sleep", str(2 * PATIENCE_S)], pass_fds=[fd]).pid

    child(hold, "parent's")
    busy = child(fork, lambda: hold("child's", 2 * MIB))
    others = {child(fork, lambda: delattr(here, "tensor")), child(start_keeping_descriptors)}
    found = listed()
    assert accounts(found[child.pid]) == child(own_accounts)
    assert accounts(found[busy])["pool_bytes", "cpu"][3] == {"child's": 2 * MIB}
    assert not others & found.keys()
    child.kill()
    assert listed().keys() & {child.pid, busy, *others} == {busy}


def test_another_user_cannot_read_a_process(child):
    def can_read(**who):
        words = [*who.pop("prefix", ()), "head", "-c8", descriptor(child.pid, "status")]
        return subprocess.run(words, capture_output=True, **who).returncode == 0

    child(hold, "private")
    assert descriptor(child.pid, "status").stat().st_mode & 0o777 == 0o600
    assert can_read()
    # Only root can become another user. Anybody else can lose its rights in a namespace.
    assert not can_read(**{"user": 65534} if os.geteuid() == 0 else {"prefix": ["unshare", "-U"]})


def test_on_a_terminal_the_view_is_live_fits_the_screen_and_ends_with_ctrl_c(child):
    child(lambda: tw.set_limit("pool_bytes", "16MiB"))
    child(hold, "first", 8 * MIB)
    with on_terminal("top", "-i", "20ms", "-p", child.pid, rows=12, columns=100) as (top, screen):
        modes = termios.tcgetattr(screen.fd)
        assert "50% pool_bytes" in screen.until('"first" 8 MiB')
        child(lambda: (delattr(here, "tensor"), hold("second", 8 * MIB)))
        screen.until('"second" 8 MiB')
        termios.tcsetwinsize(screen.fd, (5, 40))
        screen.until("more lines")
        text = ""
        while text.count("\x1b[H") < 2:
            text += screen.until("\x1b[H")
        lines = re.sub(r"\x1b\[.", "", text.split("\x1b[H")[1]).splitlines()
        assert (len(lines), max(map(len, lines))) == (4, 39)
        screen.press("\x03")
        assert top.wait(PATIENCE_S) == -signal.SIGINT
        assert termios.tcgetattr(screen.fd) == modes


def test_a_closed_pipe_ends_it_quietly():
    with started("top", "--follow", "--interval", "10ms") as top:
        assert "Tensorweir process" in top.stdout.readline()
        top.stdout.close()
        assert (top.wait(PATIENCE_S), top.stderr.read()) == (141, "")
