"""Bytes, transfers and errors for each path, in Python and as Prometheus text."""

import os
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorweir as tw
from harness import KIB, MAPPED, MIB, TCP, failure, filled, here

FIELDS = "transfers", "errors", "cancelled", "bytes_read", "bytes_written"


def counted():
    """The counters that are not zero."""
    rows = {(row.role, row.path): row for row in tw.counters()}
    found = {key: {f: n for f in FIELDS if (n := getattr(row, f))} for key, row in rows.items()}
    return {key: fields for key, fields in found.items() if fields}


def samples(text):
    """As Prometheus's own client library reads them."""
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(text, name, **labels):
    (found,) = (s.value for s in samples(text) if (s.name, s.labels) == (name, labels))
    return found


def test_both_ends_count_exactly_what_moved(owner, caller, way):
    def move():
        here.engine.connect(handle)
        here.engine.notify(handle, b"moves no tensor").wait()
        here.engine.read(handle, filled(9 * MIB)).wait()
        blocks = tw.Blocks(KIB, remote=[5, 1, 7])
        for transfer in [here.engine.write(handle, filled(3 * KIB), blocks) for _ in range(50)]:
            transfer.wait()

    handle = owner.share(filled(9 * MIB))
    assert caller(counted) == {}
    caller(move)
    moved = {"bytes_read": 9 * MIB, "bytes_written": 150 * KIB}
    assert caller(counted) == {("caller", way.path): {"transfers": 51, **moved}}
    served = owner(counted)
    if way == MAPPED:
        assert served == {}
    else:
        assert served["owner", way.path].pop("transfers") >= 51
        assert served == {("owner", way.path): moved}


def test_a_batch_counts_its_bytes_under_each_path_that_it_took(spawn):
    near, far = spawn().open_engine(MAPPED), spawn().open_engine(TCP)
    handles = near.share(filled(KIB)), far.share(filled(2 * KIB))
    caller = spawn().open_engine(MAPPED)
    caller(lambda: here.engine.submit([tw.Read(h, filled(h.nbytes)) for h in handles]).wait())
    assert caller(counted) == {
        ("caller", "shm"): {"bytes_read": KIB},
        ("caller", "tcp"): {"bytes_read": 2 * KIB, "transfers": 1},
    }


def test_failures_are_errors_and_cancellations_are_not(spawn):
    owner, caller = spawn().open_engine(TCP), spawn().open_engine(TCP)
    handle, closed = owner.share(filled(KIB)), owner.grant()
    owner(lambda: here.grant.close())
    assert isinstance(caller(lambda: failure(here.engine.read(closed, filled(KIB)))), tw.Error)
    assert owner(counted) == {("owner", "tcp"): {"errors": 1}}
    caller(lambda: here.engine.connect(handle).pid)
    owner.stop()
    caller(lambda: here.engine.read(handle, filled(KIB)).cancel())
    with pytest.raises(tw.TimeoutError):
        caller(lambda: here.engine.read(handle, filled(KIB)).wait(0.01))
    assert caller(counted) == {
        ("caller", None): {"errors": 1},
        ("caller", "tcp"): {"errors": 1, "cancelled": 1},
    }


def test_a_forked_child_counts_from_zero_and_apart(child):
    def move(nbytes):
        with tw.Engine() as engine:
            engine.read(engine.register(tw.zeros(nbytes, "uint8")).handle, filled(nbytes)).wait()
        return counted()["caller", "shm"]["bytes_read"]

    def fork():
        move(100)
        if (pid := os.fork()) == 0:
            os._exit(move(7) if counted() == {} else 1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), move(100)

    assert child(fork) == (7, 200)


def test_metrics_have_the_ledger_and_the_counters_and_keep_names_as_text(child):
    def work():
        tw.set_limit("pool_bytes", "1GiB")
        here.engine, here.tensor = tw.Engine(), tw.zeros(MIB, "uint8", name=name)
        here.engine.read(here.engine.register(here.tensor).handle, filled(MIB)).wait()
        return tw.metrics(), str(tw.counters())

    name = 'a"} 1\nfake_metric{x="\\ é\x1b[2J'
    text, table = child(work)
    assert re.match(r"role +path +transfers +errors", table)
    assert re.search(r"caller +shm +1 +0 +0 +1 MiB +0 B", table)
    assert "\x1b" not in text
    assert all(sample.name.startswith("tensorweir_") for sample in samples(text))
    for found, pid in (text, {}), (tw.metrics(all_processes=True), {"pid": str(child.pid)}):
        pool = {"resource": "pool_bytes", "device": "cpu", **pid}
        lane = {"role": "caller", "path": "shm", **pid}
        holder = name.replace("\x1b", r"\u{1b}")
        assert value(found, "tensorweir_resource_held", holder=holder, **pool) == MIB
        assert value(found, "tensorweir_resource_limit", **pool) == 1 << 30
        assert value(found, "tensorweir_transfers_total", **lane) == 1
        assert value(found, "tensorweir_errors_total", **lane) == 0
        assert value(found, "tensorweir_transferred_bytes_total", direction="read", **lane) == MIB
