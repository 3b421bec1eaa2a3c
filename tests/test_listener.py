"""Strangers on an engine's sockets, and strangers where an engine was expected."""

import contextlib
import socket
import struct
import time

import pytest

import tensorweir as tw
from harness import (
    KIB,
    MIB,
    PATIENCE_S,
    RING,
    TCP,
    eventually,
    filled,
    footprint,
    here,
    noise,
    promptly,
    read,
    spare_descriptors,
    status_bytes,
)

MAX_STRANGERS = 256
PREAMBLE, NEXT_PREAMBLE = (b"TWEIR\0" + struct.pack("<H", version) for version in (2, 3))


def frame(body):
    return struct.pack("<I", len(body)) + body


# The variant, then an engine id, a pid, an attempt and a nonce.
HELLO = PREAMBLE + frame(b"\0" + bytes(range(16)) + b"\1\1" + bytes(16))
OPEN_WITH_A_WRONG_PROOF = frame(b"\1\1\0" + bytes(32))
NOTIFY = frame(b"\4\0\5hello")

pytestmark = pytest.mark.parametrize("way", [RING, TCP], ids=["unix", "tcp"])


@pytest.fixture
def handle(owner):
    return owner.share(filled(MIB, 1))


@pytest.fixture
def dial(owner, way):
    """Connects a bare socket to the owner. All are closed with the test."""
    port, engine_id = owner(lambda: (here.engine.port, here.engine.id))
    with contextlib.ExitStack() as stack:

        def connect():
            if way == TCP:
                return stack.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            stranger = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            stranger.connect(f"\0tensorweir-{engine_id}")
            stranger.settimeout(10)
            return stranger

        yield connect


def until_hung_up(stranger):
    received = b""
    with contextlib.suppress(ConnectionError):
        while more := stranger.recv(KIB):
            received += more
    return received


def send(stranger, data):
    with contextlib.suppress(ConnectionError):
        stranger.sendall(data)


def descriptors(owner):
    return owner(footprint)["descriptors"]


def test_garbage_gets_nothing_and_the_owner_keeps_serving(engine, owner, handle, dial):
    before = descriptors(owner)
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n",
        PREAMBLE + b"\xff\xff\xff\xff",
        PREAMBLE + NOTIFY,
        HELLO + NOTIFY,
        HELLO + OPEN_WITH_A_WRONG_PROOF + NOTIFY,
        *(start + noise(4 * KIB, seed).tobytes() for start in (b"", HELLO) for seed in range(50)),
    ]:
        with dial() as stranger:
            send(stranger, garbage)
            if stranger.family == socket.AF_UNIX:  # A packet may happen to be a harmless wake-up.
                stranger.shutdown(socket.SHUT_WR)
            assert len(until_hung_up(stranger)) < 100
    eventually(lambda: descriptors(owner) == before)
    assert (read(engine, handle) == 1).all()
    assert owner(lambda: (here.engine.notifications(0), here.engine.lost_peers(0))) == ([], [])


def test_half_a_handshake_holds_up_nobody(engine, owner, handle, dial):
    before, strangers = descriptors(owner), [dial() for _ in HELLO]
    for length, stranger in enumerate(strangers):
        send(stranger, HELLO[: length + 1])
    with promptly():
        assert read(engine, handle).all()
    for stranger in strangers:
        stranger.close()
    eventually(lambda: descriptors(owner) == before + 1)


def test_a_flood_of_connections_costs_bounded_memory(engine, owner, way, handle, dial):
    engine.connect(handle)
    before, before_bytes = descriptors(owner), owner(status_bytes, "VmRSS")
    for _ in range(3):
        strangers = [dial() for _ in range(3 * MAX_STRANGERS)]
        with promptly(), way.engine() as newcomer:
            assert read(engine, handle).all()
            assert read(newcomer, handle).all()
            assert descriptors(owner) <= before + MAX_STRANGERS + 1
        for stranger in strangers:
            stranger.close()
    eventually(lambda: descriptors(owner) == before)
    assert owner(status_bytes, "VmHWM") < before_bytes + 32 * MIB


def test_a_flood_that_uses_up_the_descriptors_does_not_shut_out_a_peer(engine, owner, handle, dial):
    def restrict():
        here.restriction = spare_descriptors(20)
        here.restriction.__enter__()

    owner(restrict)
    for _ in range(60):
        dial()
    assert read(engine, handle).all()


@pytest.mark.parametrize(
    ("greeting", "error", "message"),
    [
        (NEXT_PREAMBLE, tw.MismatchError, "version 3 and this process version 2; install the same"),
        (b"HTTP/1.1 400 Bad Request\r\n", tw.PeerLostError, "not a Tensorweir engine"),
    ],
    ids=["another version", "another program"],
)
def test_a_listener_that_speaks_something_else_is_named(way, greeting, error, message):
    tensor = filled(KIB)
    with tw.Engine() as gone:
        handle = gone.register(tensor).handle
    with socket.create_server(("127.0.0.1", gone.port)) as server, way.engine() as engine:
        server.settimeout(PATIENCE_S)
        transfer = engine.read(handle, filled(KIB))
        with server.accept()[0] as connection:
            connection.sendall(greeting)
            with pytest.raises(error, match=message):
                transfer.wait(PATIENCE_S)


def test_a_caller_of_another_version_is_told_ours_and_hung_up_on(engine, owner, handle):
    address = owner(lambda: here.engine.addresses[0])
    with socket.create_connection(address, PATIENCE_S) as stranger, promptly():
        stranger.sendall(NEXT_PREAMBLE)
        assert until_hung_up(stranger).startswith(PREAMBLE)
    assert read(engine, handle).all()


def test_a_caller_that_was_crowded_out_before_its_proof_dials_again(owner, caller, handle, dial):
    def start():
        here.local = filled(MIB)
        here.transfer = here.engine.read(handle, here.local)

    before = descriptors(owner)
    owner.stop()
    caller(start)
    caller.stop()
    owner.resume()
    for _ in range(MAX_STRANGERS + 8):
        dial()
    eventually(lambda: descriptors(owner) > before + 250)
    time.sleep(0.5)  # The oldest stranger is dropped after 0.1 s.
    caller.resume()
    caller(lambda: here.transfer.wait(PATIENCE_S))
    assert caller(lambda: here.local.all())
