"""The command, with NICs. It is cargo's binary, since an interpreter is slow to start here."""

from pathlib import Path

import tensorweir as tw
from command import report
from harness import KIB, RDMA_POOL, RDMA_STAGED, filled, here, ip, used

BINARY = {"command": [Path(__file__).parents[2] / "target" / "debug" / "tensorweir"]}


def test_doctor_describes_and_tries_each_port():
    ip("link set eth3 down")
    found = report("doctor", prefix=["prlimit", "--memlock=67108864", "unshare", "-r"], **BINARY)
    ports = {it["facts"]["port"]: it for it in found["findings"] if it["check"] == "nic"}
    assert [it["status"] for it in ports.values()] == ["ok", "ok", "ok", "warning"]
    assert (ports["rxe1"]["facts"]["gid"], ports["rxe3"]["facts"]["active"]) == (
        "198.51.100.2",
        False,
    )
    assert ports["rxe0"]["facts"]["queue_pairs"] > 0
    tried = [it["facts"] for it in found["findings"] if it["check"] == "path" and it["facts"]]
    assert {it["port"]: it["path"] for it in tried if it["port"]} == {
        f"rxe{number}": "rdma" for number in range(3)
    }
    (memlock,) = (it for it in found["findings"] if it["check"] == "memlock")
    assert "ulimit -l" in memlock["remedy"]


def test_top_sums_a_nic_over_processes_and_counts_rdma(spawn):
    owner = spawn().open_engine(RDMA_STAGED, nics=["rxe0"])
    caller = spawn().open_engine(RDMA_POOL, nics=["rxe0"])
    caller(lambda: tw.set_limit("queue_pairs", 9))
    owner(lambda: tw.set_limit("nic_entries", 8))
    handle = owner.share(filled(64 * KIB))
    caller(lambda: here.engine.read(handle, tw.empty(64 * KIB, "uint8")).wait())
    frame = report("top", **BINARY)
    totals = {it["resource"]: it for it in frame["nics"] if it["nic"] == "rxe0"}
    pairs, entries = totals["queue_pairs"], totals["nic_entries"]
    assert (pairs["used"], pairs["limit"], pairs["processes"]) == (2, 9, 2)
    assert entries["used"] >= owner(used, "nic_entries") + caller(used, "nic_entries") > 0
    counters = {it["pid"]: it["counters"] for it in frame["processes"]}
    for child, role in (owner, "owner"), (caller, "caller"):
        assert [(it["role"], it["path"], it["bytes_read"]) for it in counters[child.pid]] == [
            (role, "rdma", 64 * KIB)
        ]
