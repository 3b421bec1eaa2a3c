"""Links that die, and peers that die, in the middle of a transfer."""

import subprocess
import time

import numpy as np
import pytest

import tensorweir as tw
from harness import (
    KIB,
    MIB,
    PATIENCE_S,
    RDMA_POOL,
    RDMA_STAGED,
    eventually,
    failure,
    filled,
    here,
    ip,
    mend,
    noise,
    promptly,
    read,
    sent_bytes,
    warnings,
)

LEN = 24 * MIB
WITH_TCP = ["rdma", "tcp"]
each_verb = pytest.mark.parametrize("verb", ["read", "write"])


def tc(command):
    subprocess.run(["tc", *command.split()], check=True)


@pytest.fixture
def ip_now():
    """Runs commands in an `ip` that has started already. Starting one can outlast a transfer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["ip", "-oneline", "-batch", "-"], **pipes) as process:

        def run(command):
            print(command, "link show lo", sep="\n", file=process.stdin, flush=True)
            assert "LOOPBACK" in process.stdout.readline()

        run("link set lo up")
        yield run
        # Forked children hold its input open too, so it would never see the end of that.
        process.kill()


def pool(data):
    return RDMA_POOL.place(data)


def start(engine, owner, verb):
    """Starts a large transfer. Returns it once it is under way, with the check of its bytes."""
    data = noise(LEN)
    theirs, ours = (data, filled(LEN)) if verb == "read" else (filled(LEN), data)
    handle, local = owner.share(theirs), pool(ours)
    engine.connect(handle)
    before = sum(map(sent_bytes, range(4)))
    transfer = getattr(engine, verb)(handle, local)
    eventually(lambda: sum(map(sent_bytes, range(4))) > before + MIB)
    return transfer, lambda: np.array_equal(local if verb == "read" else owner.contents(), data)


@pytest.fixture
def owner(spawn):
    return spawn().open_engine(RDMA_POOL, transports=WITH_TCP, nics=["rxe2", "rxe3"])


@each_verb
@pytest.mark.parametrize("cut", ["eth0 down", "eth2 down", "cable0 nomaster"])
def test_a_cut_link_leaves_its_chunks_to_another_nic_and_is_used_again(owner, verb, cut, ip_now):
    with tw.Engine(transports=WITH_TCP, nics=["rxe0", "rxe1"]) as engine:
        # Slow, so that the link still has chunks in flight when it is cut.
        tc("qdisc add dev eth0 root netem delay 20ms")
        handle, local = owner.share(filled(8 * MIB)), pool(filled(8 * MIB))

        def uses_the_first():
            before = sent_bytes(0)
            engine.write(handle, local).wait(PATIENCE_S)
            return sent_bytes(0) > before + MIB // 2

        eventually(uses_the_first)
        transfer, is_right = start(engine, owner, verb)
        ip_now(f"link set {cut}")
        assert not transfer.done()
        transfer.wait(PATIENCE_S)
        assert is_right()
        assert transfer.paths == ["rdma"]

        tc("qdisc delete dev eth0 root")
        ip("link set cable0 master switch")
        mend(0)
        mend(2)
        eventually(uses_the_first)


@each_verb
@pytest.mark.parametrize("way", [RDMA_POOL, RDMA_STAGED], ids=["direct", "staged"])
def test_with_every_link_cut_the_rest_goes_by_tcp_with_one_warning(spawn, child, verb, way, ip_now):
    owner = spawn().open_engine(way, transports=WITH_TCP, nics=["rxe2"])
    child.open_engine(way, transports=WITH_TCP, nics=["rxe0"])
    data = noise(LEN)
    handle = owner.share(data if verb == "read" else filled(LEN))

    def run():
        here.local = way.place(filled(LEN) if verb == "read" else noise(LEN))
        here.transfer = getattr(here.engine, verb)(handle, here.local)

    before = sent_bytes(0) + sent_bytes(2)
    child(run)
    eventually(lambda: sent_bytes(0) + sent_bytes(2) > before + MIB)
    ip_now("link set cable0 nomaster")
    assert child(lambda: failure(here.transfer) or here.transfer.paths) == ["rdma", "tcp"]
    assert np.array_equal(child(lambda: here.local) if verb == "read" else owner.contents(), data)
    assert sum("tcp, not rdma" in warning for warning in child(warnings)) == 1


def test_without_tcp_a_transfer_waits_for_its_link_and_then_times_out(owner):
    with tw.Engine(transports=["rdma"], nics=["rxe0"], timeout=6) as engine:
        transfer, is_right = start(engine, owner, "read")
        ip("link set cable0 nomaster")
        time.sleep(1.5)
        ip("link set cable0 master switch")
        transfer.wait(PATIENCE_S)
        assert is_right()

        ip("link set eth0 down")
        with pytest.raises(tw.PeerSilentError, match="rxe0"):
            read(engine, owner.share(filled(KIB)))


def test_a_write_that_was_held_up_in_the_network_never_lands_over_a_later_one(spawn):
    owner = spawn().open_engine(RDMA_POOL, transports=WITH_TCP, nics=["rxe2"])
    handle = owner.share(filled(KIB))
    with tw.Engine(transports=WITH_TCP, nics=["rxe0"]) as engine:
        engine.write(handle, pool(filled(KIB, 1))).wait()
        tc("qdisc add dev eth0 root netem delay 4s")
        late = engine.write(handle, pool(filled(KIB, 2)))
        late.wait(PATIENCE_S)
        assert late.paths == ["rdma", "tcp"]
        engine.write(handle, pool(filled(KIB, 3))).wait()
        before = sent_bytes(0)
        eventually(lambda: sent_bytes(0) > before + 2 * KIB)
        tc("qdisc delete dev eth0 root")
    assert (owner.contents() == 3).all()


@each_verb
def test_a_peer_that_is_killed_in_mid_transfer_is_lost_promptly(owner, verb):
    with tw.Engine(transports=WITH_TCP, nics=["rxe0", "rxe1"]) as engine:
        transfer, _ = start(engine, owner, verb)
        with promptly():
            owner.kill()
            with pytest.raises(tw.PeerLostError, match=f"pid {owner.pid}"):
                transfer.wait()


@each_verb
def test_an_access_error_fails_one_transfer_and_not_those_behind_it(owner, verb):
    handle, closed = owner.share(noise(KIB)), owner.grant(writable=True)
    with tw.Engine(transports=WITH_TCP, nics=["rxe0"]) as engine:
        locals_ = [pool(noise(KIB) * (verb == "write")) for _ in range(9)]
        for one in handle, closed:
            engine.write(one, pool(noise(KIB))).wait()
        # The request is on the wire before the grant closes, and arrives after.
        tc("qdisc add dev eth0 root netem delay 400ms")
        owner.start(lambda: (time.sleep(0.1), here.grant.close()))
        handles = [handle] * 2 + [closed] + [handle] * 6
        pairs = zip(handles, locals_, strict=True)
        transfers = [getattr(engine, verb)(*pair) for pair in pairs]
        owner.result()
        errors = [*map(failure, transfers)]
        tc("qdisc delete dev eth0 root")
    assert isinstance(errors.pop(2), tw.AccessError)
    assert errors == [None] * 8
    assert all(np.array_equal(local, noise(KIB)) for local in locals_[3:])


def test_a_stopped_owner_is_still_read_and_a_write_that_it_cannot_fence_says_so(owner):
    handle = owner.share(noise(KIB))
    with tw.Engine(transports=["rdma"], nics=["rxe0"]) as engine:
        engine.connect(handle)
        owner.stop()
        assert np.array_equal(read(engine, handle), noise(KIB))
        ip("link set cable0 nomaster")
        with promptly(), pytest.raises(tw.TimeoutError) as raised:
            engine.write(handle, pool(filled(KIB))).wait(0.2)
        assert raised.value.may_still_land
        owner.resume()
