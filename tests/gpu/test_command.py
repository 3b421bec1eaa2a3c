"""The command, with a GPU."""

import json
import subprocess
import sys


def report(*words):
    command = [sys.executable, "-m", "tensorweir", *words, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return json.loads(done.stdout)


def test_doctor_tries_the_gpu_and_its_path():
    findings = report("doctor")["findings"]
    gpu = next(it for it in findings if it["check"] == "gpu")
    assert (gpu["status"], gpu["facts"]["device"]) == ("ok", "cuda:0")
    paths = {it["facts"].get("memory"): it["facts"] for it in reversed(findings)}
    assert paths["cuda:0"]["path"] == "cuda-ipc"


def test_bench_moves_gpu_memory():
    rows = report("bench", "--memory=cuda", "--sizes=4k,16m", "--depth=2", "-d", "20ms")["results"]
    assert [row["paths"] for row in rows] == [["cuda-ipc"]] * 4
