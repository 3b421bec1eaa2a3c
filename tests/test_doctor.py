"""`tensorweir doctor`, on a machine that is made unwell in one way after another."""

import os
import re
import sys
import tomllib
from pathlib import Path

import tensorweir as tw
from command import on_terminal, report, run
from harness import PATIENCE_S

WITHOUT_HUGE_PAGES = """
import ctypes, os, sys
PR_SET_THP_DISABLE = 41
assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


def findings(*words, **options):
    """By check. Whatever is wrong must have a remedy."""
    found, by_check = report("doctor", *words, **options), {}
    for finding in found["findings"]:
        assert bool(finding["remedy"]) == (finding["status"] in ("warning", "problem"))
        by_check.setdefault(finding["check"], []).append(finding)
    for status in "warning", "problem":
        assert found[f"{status}s"] == sum(it["status"] == status for it in found["findings"])
    return by_check


def paths(found):
    return [it["facts"]["path"] for it in found["path"] if it["facts"].get("port", 1) is None]


def test_it_reports_what_a_process_really_gets(child):
    def small_page_bytes():
        _kept = tw.empty(16 << 20, "uint8")
        return sum(row.used for row in tw.usage() if row.resource == "small_page_bytes")

    found = findings()
    assert found["huge pages"][0]["facts"]["obtained"] == (child(small_page_bytes) == 0)
    assert [path for path in paths(found) if path in ("shm", "tcp")] == ["shm", "shm", "tcp"]
    assert found["top"][0]["status"] == "ok"
    assert {"settings", "system", "descriptors", "memlock", "nic", "gpu"} <= found.keys()


def test_a_path_that_a_limit_blocks_has_that_limit_as_its_remedy():
    found = findings(env={"TENSORWEIR_LIMIT_POOL_BYTES": "1"}, status=1)
    blocked = [it for it in found["path"] if "pool_bytes" in it["finding"]]
    assert blocked
    assert all("raise the limit" in it["remedy"] for it in blocked)


def test_tight_limits_are_warnings_that_fail_only_a_strict_run():
    # In a user namespace not even root may lock more than its limit.
    prefix = ["unshare", "-r", "prlimit", "--nofile=256:512", "--memlock=65536"]
    prefix += [sys.executable, "-c", WITHOUT_HUGE_PAGES]
    found = findings("--strict", prefix=prefix, status=1)
    (pages,), (descriptors,), (memlock,) = (
        found["huge pages"],
        found["descriptors"],
        found["memlock"],
    )
    assert pages["facts"]["reserved"] or re.search("disabled", pages["finding"])
    assert pages["facts"]["reserved"] or "vm.nr_hugepages" in pages["remedy"]
    assert 200 < descriptors["facts"]["opened"] < 256
    assert "hard limit" in descriptors["remedy"]
    assert memlock["facts"] == {"limit_bytes": 65536, "locked": False}
    status, out, _ = run("doctor", prefix=prefix)
    assert status == 0
    assert re.search(r"^warning +descriptors .*\n.*\n +remedy: ", out, re.MULTILINE)
    assert "\x1b" not in out


def test_every_wrong_setting_is_named_and_the_other_checks_go_on():
    env = {
        "TENSORWEIR_POLLERS": "many\x1b[2J",
        "TENSORWEIR_LIMIT_POOL_BYTES": "6 parsecs",
        "TENSORWEIR_HUGEPAGES": "0",
        "TENSORWEIR_TCP_STREAMS": " 2\n",
        "TENSORWEIR_SECRET": "hunter2",
        "TENSORWEIR_SECRETS": "hunter2",
        "TENSORWEIR_HOST": "127.0.0.1",
    }
    found = findings(env=env, status=1)
    settings = {it["facts"]["variable"]: it for it in found["settings"]}
    statuses = [settings[name]["status"] for name in env]
    assert statuses == ["problem", "problem", "warning", "ok", "ok", "warning", "ok"]
    assert "per_nic" in settings["TENSORWEIR_POLLERS"]["finding"]
    assert "TENSORWEIR_HUGE_PAGES" in settings["TENSORWEIR_HUGEPAGES"]["remedy"]
    assert "hunter2" not in str(found)
    assert paths(found)[:2] == ["shm", "shm"]


def test_a_loopback_that_is_down_is_a_problem():
    found = findings(prefix=["unshare", "-rn"], status=1)
    problems = [it for it in found["path"] if it["status"] == "problem"]
    assert any("ip link set lo up" in it["remedy"] for it in problems)


def test_a_terminal_gets_colour_and_progress():
    with on_terminal("doctor") as (doctor, screen):
        shown = screen.until(" problem")
        assert doctor.wait(PATIENCE_S) == 0
    assert re.search(r"\[.*\] \d/5", shown)
    assert re.search(r"\x1b\[32mok +\x1b\[0m settings", shown)


def test_the_wheel_s_script_works_in_a_folder_that_shadows_the_package(tmp_path):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["tensorweir"].split(":")
    script, folder = tmp_path / "script", tmp_path / os.fsdecode(b"na\xefve ' \xc3\xa9")
    script.write_text(f"import sys\nfrom {module} import {function}\nsys.exit({function}())")
    folder.mkdir()
    (folder / "tensorweir.py").write_text("raise SystemExit('shadowed')")
    found = findings(command=[sys.executable, script], cwd=folder)
    assert paths(found)[:2] == ["shm", "shm"]
