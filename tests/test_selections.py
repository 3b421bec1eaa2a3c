"""`Blocks` and `Spans`, checked against numpy's indexing."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import tensorweir as tw
from harness import KIB, MIB, filled, noise


@pytest.mark.every_rdma_way
def test_blocks_move_by_index_in_each_tensor_of_a_list(engine, owner):
    random = np.random.default_rng(0)
    for size, count in [(1, 5000), (100, 7), (512, 5000), (16 * KIB, 300), (MIB + 1, 3)]:
        theirs = [noise(size * 2 * count, seed).reshape(-1, size) for seed in (1, 2)]
        ours = [noise(size * (count + 1), seed).reshape(-1, size) for seed in (3, 4)]
        remote, local = random.permutation(2 * count)[:count], random.permutation(count + 1)[:count]
        handle, expected = owner.share(theirs), [tensor.copy() for tensor in ours]

        engine.read(handle, ours, tw.Blocks(size, remote=remote, local=local)).wait()
        for source, target in zip(theirs, expected, strict=True):
            target[local] = source[remote]
        assert_equal(ours, expected)

        engine.write(handle, ours, tw.Blocks(size, remote=remote, local=local[::-1])).wait()
        for source, target in zip(ours, theirs, strict=True):
            target[remote] = source[local[::-1]]
        assert_equal(owner.contents(), theirs)


@pytest.mark.not_on_rdma(reason="the emulator takes minutes")
def test_a_hundred_thousand_blocks_over_160_tensors_arrive(engine, owner):
    cache = noise(160 * 700 * 256).reshape(160, 700, 256)
    chosen = np.random.default_rng(0).permutation(700)[:625]
    local = np.zeros((160, 625, 256), "uint8")
    transfer = engine.read(owner.share(list(cache)), list(local), tw.Blocks(256, remote=chosen))
    transfer.wait()
    assert transfer.nbytes == 100_000 * 256
    assert np.array_equal(local, cache[:, chosen])


@pytest.mark.every_rdma_way
def test_a_stride_and_an_offset_move_one_head_of_each_block(engine, owner):
    theirs, ours = noise(10 * 8 * KIB).reshape(10, 8, KIB), filled(6 * 2 * KIB).reshape(6, 2, KIB)
    remote, local, handle = [9, 0, 4], [1, 5, 2], owner.share(theirs)
    layout = {"remote_stride": "8KiB", "local_stride": 2 * KIB, "local_offset": KIB}
    expected = ours.copy()

    engine.read(handle, ours, tw.Blocks(KIB, remote, local, remote_offset=7 * KIB, **layout)).wait()
    expected[local, 1] = theirs[remote, 7]
    assert_array_equal(ours, expected)

    engine.write(handle, ours, tw.Blocks("1KiB", remote, local, remote_offset=0, **layout)).wait()
    theirs[remote, 0] = ours[local, 1]
    assert_array_equal(owner.contents(), theirs)


@pytest.mark.every_rdma_way
def test_spans_move_ranges_of_any_length(engine, owner):
    random = np.random.default_rng(0)
    lengths = np.array([*random.integers(0, 300, 5000), 0, 3 * MIB + 1])
    remote = np.cumsum(lengths + random.integers(0, 3, len(lengths))) - lengths
    local = lengths.sum() - np.cumsum(lengths)
    theirs, ours = noise(int(remote[-1] + lengths[-1])), filled(lengths.sum())
    spans = tw.Spans(remote=remote, local=local, lengths=lengths)
    pieces = [slice(start, start + length) for start, length in zip(remote, lengths, strict=True)]
    assert len(spans) == len(lengths)

    engine.read(owner.share(theirs), ours, spans).wait()
    assert np.array_equal(ours, np.concatenate([theirs[piece] for piece in reversed(pieces)]))

    engine.write(owner.share(np.zeros_like(theirs)), ours, spans).wait()
    expected = np.zeros_like(theirs)
    for piece in pieces:
        expected[piece] = theirs[piece]
    assert np.array_equal(owner.contents(), expected)


def test_indices_may_be_lists_or_any_integer_array(engine, owner):
    handle = owner.share(np.arange(8.0))
    dtypes = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", ">i4"]
    for indices in [
        [6, 4, 2],
        (6, 4, 2),
        range(6, 0, -2),
        [np.uint64(6), np.int8(4), 2],
        array.array("H", [6, 4, 2]),
        np.arange(8)[6:0:-2],
        *(np.array([6, 4, 2], dtype) for dtype in dtypes),
    ]:
        local = np.zeros(3)
        engine.read(handle, local, tw.Blocks(8, remote=indices, local=[0, 1, 2])).wait()
        assert local.tolist() == [6, 4, 2]


def test_a_side_without_indices_is_taken_in_order_and_a_source_may_repeat(engine, owner):
    handle, local = owner.share(np.arange(1.0, 5.0)), np.zeros(4)
    engine.read(handle, local, tw.Blocks(8, remote=[3, 3, 0])).wait()
    assert local.tolist() == [4, 4, 1, 0]
    engine.read(handle, local, tw.Blocks(8, local=[3, 0])).wait()
    assert local.tolist() == [2, 4, 1, 1]


def test_a_selection_keeps_its_own_copy_of_the_indices(engine, owner):
    indices, local = np.array([2, 1]), np.zeros(2)
    blocks = tw.Blocks(8, remote=indices)
    indices[:] = 1 << 40
    engine.read(owner.share(np.arange(3.0)), local, blocks).wait()
    assert (len(blocks), local.tolist()) == (2, [2, 1])


def test_parts_of_a_batch_may_interleave_in_one_tensor(engine, owner):
    handle, local = owner.share(np.arange(4.0)), np.zeros(4)
    even, odd = tw.Blocks(8, [3, 2], [0, 2]), tw.Blocks(8, [1, 0], [1, 3])
    engine.submit([tw.Read(handle, local, even), tw.Read(handle, local, odd)]).wait()
    assert local.tolist() == [3, 1, 2, 0]


@pytest.mark.parametrize("verb", ["read", "write"])
def test_empty_tensors_and_selections_succeed_and_notify(engine, owner, verb):
    nothing, no_tensors = owner.share(np.zeros((0, 3))), owner.share([])
    handle, local = owner.share(filled(8, 1)), filled(8, 2)
    cases = [
        (nothing, np.zeros((0, 3))),
        (no_tensors, []),
        (handle, local, tw.Blocks(4, remote=[], local=[])),
        (handle, local, tw.Spans([], [], [])),
        (handle, local, tw.Spans([8, 0], [0, 0], [0, 0])),
    ]
    for arguments in cases:
        transfer = getattr(engine, verb)(*arguments, notify=b"nothing")
        transfer.wait()
        assert transfer.nbytes == 0
        assert owner.payloads(1) == [b"nothing"]
    engine.submit([]).wait()
    assert (local == 2).all()
    assert (owner.contents() == 1).all()
