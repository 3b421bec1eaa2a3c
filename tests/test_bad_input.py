"""Each mistake gets an error that names it, with nothing written and the engine still usable."""

import numpy as np
import pytest

import tensorweir as tw
from harness import KIB, filled, here, read

MAX_SELECTED, MAX_PLAN_SPANS, MAX_TENSORS = 1 << 24, 1 << 26, 65_536


@pytest.fixture
def local():
    return np.full(256, 2, "float32")


@pytest.fixture
def handle(engine, owner, local):
    """1 KiB of float32, like `local`. Neither may change, and the engine must go on working."""
    handle = owner.share(np.ones(256, "float32"))
    yield handle
    assert (read(engine, handle) == 1).all()
    assert (local == 2).all()
    assert owner.payloads() == []


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tw.Blocks(4, [0, -1], [0, 1]), ValueError, r"remote\[1\] is negative"),
        (lambda: tw.Blocks(4, [0], np.array([-1], "int8")), ValueError, r"local\[0\] is negative"),
        (lambda: tw.Spans([0], [0], [-4]), ValueError, r"lengths\[0\] is negative"),
        (lambda: tw.Blocks(4, [1 << 64]), ValueError, "overflows"),
        (lambda: tw.Blocks(4, [0, 1 << 63]), ValueError, "overflows"),
        (lambda: tw.Blocks(4, np.array([-1]).astype("uint64")), ValueError, "overflows"),
        (lambda: tw.Blocks(4, [0, 1], [0]), ValueError, "remote has 2 and local has 1"),
        (lambda: tw.Spans([0], [0], [1, 1]), ValueError, "lengths has 2"),
        (lambda: tw.Blocks(4, [0.5]), TypeError, "must be integers"),
        (lambda: tw.Blocks(4, [True, False]), TypeError, "must be integers"),
        (lambda: tw.Blocks(4, 3), TypeError, "list or an array"),
        (lambda: tw.Blocks(4, [[0, 1]]), ValueError, "one dimension"),
        (lambda: tw.Blocks(4), TypeError, "remote or local"),
        (lambda: tw.Blocks(0, [0]), ValueError, "at least 1 byte"),
        (lambda: tw.Blocks(-4, [0]), ValueError, "negative"),
        (lambda: tw.Blocks(4, [0], remote_offset=-1), ValueError, "remote_offset .* negative"),
        (lambda: tw.Blocks(1, range(MAX_SELECTED + 1)), ValueError, "limit of 16,777,216"),
    ],
)
def test_a_malformed_selection_is_refused_when_it_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_selection_that_is_out_of_range_or_overflows_is_refused(engine, handle, local):
    for selection, message in [
        (tw.Blocks(256, [0, 4], [0, 1]), "remote block index 4"),
        (tw.Blocks(256, [0, 1], [0, 4]), "local block index 4"),
        (tw.Blocks(256, [3], [0], remote_offset=1), "remote block index 3"),
        (tw.Blocks(256, [0], [2], local_stride=512), "local block index 2"),
        (tw.Blocks(256, [1 << 56], [0]), f"remote block index {1 << 56}"),
        (tw.Blocks(4, [1], [0], remote_offset=(1 << 64) - 4), "remote block index 1"),
        (tw.Spans([0, 1000], [0, 8], [8, 25]), "remote span at offset 1000"),
        (tw.Spans([0], [(1 << 63) - 1], [8]), "local span"),
        (tw.Spans([8], [8], [(1 << 63) - 1]), "span at offset 8"),
    ]:
        for start in engine.read, engine.write:
            with pytest.raises(ValueError, match=f"{message}.* out of range"):
                start(handle, local, selection, notify=b"never")


def test_overlapping_destinations_are_refused(engine, handle, local):
    first, first_two = tw.Blocks(4, [0]), tw.Blocks(8, [0])
    for start in [
        lambda: engine.read(handle, local, tw.Blocks(4, [0, 1], [3, 3])),
        lambda: engine.write(handle, local, tw.Blocks(4, [3, 3], [0, 1])),
        lambda: engine.read(handle, local, tw.Blocks(8, [0, 1], [0, 1], local_stride=4)),
        lambda: engine.write(handle, local, tw.Spans([0, 7], [0, 8], [8, 8])),
        lambda: engine.submit([tw.Read(handle, local), tw.Read(handle, local[255:], first)]),
        lambda: engine.submit([tw.Write(handle, local, first), tw.Write(handle, local, first_two)]),
    ]:
        with pytest.raises(ValueError, match="destinations overlap"):
            start()


def test_overlap_is_found_across_handles_and_between_source_and_destination(engine, way):
    tensor = way.place(np.arange(8.0))
    whole, tail = (engine.register(view, writable=True).handle for view in (tensor, tensor[4:]))
    with pytest.raises(ValueError, match="destinations overlap"):
        engine.submit([tw.Write(whole, np.zeros(8)), tw.Write(tail, np.zeros(4))])
    with pytest.raises(ValueError, match="source overlaps a destination"):
        engine.read(tail, tensor[2:6])
    engine.read(tail, tensor[:4]).wait()
    assert tensor.tolist() == [4, 5, 6, 7] * 2


def test_overlap_is_found_inside_a_region_on_either_side(engine, owner):
    def views(tensor):
        return [tensor[8:16], tensor[:0], tensor[1:9]]

    shared = owner(lambda: here.engine.register(views(filled(16)), writable=True).handle)
    apart = [filled(8), filled(0), filled(8)]
    with pytest.raises(ValueError, match="destinations overlap: remote tensor"):
        engine.write(shared, engine.register(apart))
    with pytest.raises(ValueError, match="destinations overlap: local tensor"):
        engine.read(shared, engine.register(views(filled(16)), writable=True))
    engine.read(shared, engine.register(apart, writable=True)).wait()


def test_a_wrong_size_dtype_or_layout_is_refused(engine, handle, local):
    for wrong, error, message in [
        (local[:255], ValueError, "size .*1024 bytes.*1020 bytes"),
        (filled(KIB + 1), ValueError, "size .* differs"),
        (local.view("int32"), ValueError, "dtype .*float32.*int32"),
        (local.view(">f4"), ValueError, "dtype .* differs"),
        ([local[:128], local[128:]], ValueError, "number of tensors"),
        (local.reshape(16, 16).T, ValueError, "not contiguous"),
        (local[::-1], ValueError, "not contiguous"),
        (np.zeros(128, object), TypeError, "Python objects"),
        ("text", TypeError, "DLPack or the buffer protocol"),
        ([None], TypeError, "tensor 0"),
    ]:
        for start in engine.read, engine.write:
            with pytest.raises(error, match=message):
                start(handle, wrong, notify=b"never")


def test_arguments_of_the_wrong_type_are_refused(engine, handle, local):
    for call, message in [
        (lambda: engine.read(bytes(handle), local), "Handle"),
        (lambda: engine.read(handle, local, [0]), "Blocks, Spans or None"),
        (lambda: engine.write(handle, local, notify="text"), "must be bytes"),
        (lambda: engine.submit([tw.Write(handle, local), handle]), "a Read or a Write"),
        (lambda: engine.notify("owner", b""), "a Peer or a Handle"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_one_wrong_operation_stops_a_batch_before_any_byte_moves(engine, handle, local):
    engine.connect(handle)
    with pytest.raises(ValueError, match=r"operation 1: .*size"):
        engine.submit([tw.Write(handle, local), tw.Read(handle, filled(1))], notify=b"never")


def test_a_read_only_tensor_is_no_destination(engine, handle, local):
    local.flags.writeable = False
    for destination in local, bytes(KIB):
        with pytest.raises(ValueError, match="read-only"):
            engine.read(handle, destination)
        with pytest.raises(ValueError, match="read-only"):
            engine.register(destination, writable=True)


def test_a_region_is_read_only_unless_made_writable(engine, owner, handle, local):
    def register():
        here.region = here.engine.register(here.tensor, name="weights")
        return here.region.handle

    with pytest.raises(tw.AccessError, match="read-only"):
        engine.write(owner(register), local)
    with pytest.raises(tw.AccessError, match='"weights" is read-only'):
        owner.grant(writable=True)


def test_a_damaged_handle_is_refused(handle):
    good = bytes(handle)
    cut = [good[:length] for length in range(len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [*cut, *flipped, good + b"\0"]:
        with pytest.raises(ValueError, match="handle is damaged"):
            tw.Handle.from_bytes(damaged)


def test_a_plan_or_region_beyond_its_limit_is_refused(engine, owner):
    count = 1 << 16
    handle = owner.share([filled(1)] * (MAX_PLAN_SPANS // count + 1))
    nothing = np.zeros(count, int)
    with pytest.raises(ValueError, match=r"spans in one transfer .* limit of 67,108,864"):
        engine.read(handle, [filled(1) for _ in handle], tw.Spans(nothing, nothing, nothing))
    with pytest.raises(ValueError, match=r"tensors .* limit of 65,536"):
        engine.register([b"x"] * (MAX_TENSORS + 1))
    assert read(engine, handle[0]) == 0
