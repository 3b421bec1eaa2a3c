"""A cache on the CPU, over real files."""

import gc
import itertools
import os
import re
import threading
import weakref

import numpy as np
import pytest

import tensorweir as tw
from harness import KIB, MIB

COUNT = 16 * KIB
BLOCK = 8 * COUNT


@pytest.fixture(params=[False, True], ids=["buffered", "direct"])
def cache(request, tmp_path):
    """Has room for eight blocks."""
    with tw.Cache(8 * BLOCK, spill_dir=tmp_path, direct_io=request.param) as cache:
        yield cache


def numbered(cache, count):
    return [cache.put(np.full(COUNT, float(index))) for index in range(count)]


def firsts(cache, blocks):
    return cache.run(tw.Task(lambda x: x[0].item(), read=[block]) for block in blocks)


def add(x, amount):
    x += amount


def test_tasks_run_in_order_on_the_calling_thread_with_reads_first(cache):
    blocks, total = numbered(cache, 30), cache.zeros((128, 128))

    def step(source, target, index):
        target *= 2
        target += source.reshape(128, 128)
        return index, threading.get_ident()

    tasks = (tw.Task(step, read=[it], write=[total], args=(i,)) for i, it in enumerate(blocks))
    assert cache.run(tasks) == [(index, threading.get_ident()) for index in range(30)]
    assert (cache.get(total) == sum(index * 2 ** (29 - index) for index in range(30))).all()
    stats = cache.stats()
    assert stats.hits + stats.misses == 60
    assert stats.peak_bytes <= cache.budget == 8 * BLOCK
    assert stats.bytes_in >= 22 * BLOCK <= stats.bytes_out


@pytest.mark.parametrize(
    "array",
    [
        np.arange(100_000).reshape(100, 1000)[::2, ::-3],
        np.asfortranarray(np.arange(12.0).reshape(3, 4)),
        np.arange(70_001, dtype=">i2"),
        np.array([(1, b"one")], [("number", "u2"), ("name", "S5")]),
        np.array(["2024-02-29"], "datetime64[D]"),
        np.zeros((0, 3), np.float32),
        np.float16(2.5),
        [[1, 2], [3, 4]],
    ],
    ids=lambda array: f"{np.asarray(array).dtype}{np.shape(array)}",
)
def test_any_array_comes_back_as_it_went_in(cache, array):
    block = cache.put(array)
    assert (block.shape, block.dtype) == (np.shape(array), np.asarray(array).dtype)
    for _ in range(2):
        np.testing.assert_array_equal(cache.get(block), array, strict=True)
        np.testing.assert_array_equal(cache.run([tw.Task(np.copy, [block])])[0], array, strict=True)
        numbered(cache, 9)


def test_put_and_get_copy(cache):
    array = np.ones(4)
    block = cache.put(array)
    array[0] = cache.get(block)[1] = 5
    assert cache.get(block).tolist() == [1] * 4
    assert cache.get(cache.put(b"ab")).tolist() == [97, 98]


def test_zeros_are_zeros_in_a_slot_that_was_used_and_take_no_room_before(cache):
    numbered(cache, 8)
    many = [cache.zeros(COUNT) for _ in range(1000)]
    assert cache.run(tw.Task(np.any, read=[it]) for it in many[:20]) == [False] * 20
    assert cache.stats().bytes_in == 0


@pytest.mark.parametrize("one_run", [True, False], ids=["told", "learnt"])
def test_a_repeating_sweep_loads_little_more_than_what_does_not_fit(tmp_path, one_run):
    def loads(**options):
        with tw.Cache(150 * 4 * KIB, spill_dir=tmp_path, **options) as cache:
            blocks = [cache.put(np.full(512, float(index))) for index in range(200)]
            tasks = [tw.Task(add, write=[it], args=(1,)) for it in blocks] * 10
            for some in [tasks] if one_run else ([task] for task in tasks):
                cache.run(some)
            assert [cache.get(it)[-1] for it in blocks] == list(range(10, 210))
            return cache.stats().bytes_in // (4 * KIB)

    assert loads(lookahead=False, watermarks=(100, 100)) == 2000
    assert loads() < (700 if one_run else 900)


def test_blocks_for_reading_cannot_be_written(cache):
    def misuse(x):
        with pytest.raises(ValueError, match="read-only"):
            x[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            x.flags.writeable = True
        return memoryview(x.base).readonly

    assert cache.run([tw.Task(misuse, read=numbered(cache, 1))]) == [True]


def test_a_block_named_twice_is_one_block(cache):
    blocks = numbered(cache, 8)

    def check(*arrays):
        arrays[-1][0] = 99
        return arrays[7][0]

    assert cache.run([tw.Task(check, read=blocks * 2, write=blocks)]) == [99]


def test_an_array_that_escapes_keeps_its_block_resident_and_dirty(cache):
    block, *others = numbered(cache, 30)
    (kept,) = cache.run([tw.Task(lambda x: x[1:], write=[block])])
    for value in (5, 6):
        firsts(cache, others)
        cache.flush()
        kept[0] = value
        assert cache.get(block)[1] == value
    assert cache.stats().pinned_bytes == BLOCK
    del kept
    firsts(cache, others)
    assert (cache.stats().pinned_bytes, cache.get(block)[1]) == (0, 6)


def test_an_array_that_escapes_outlives_its_block_and_its_cache(cache):
    (kept,) = cache.run([tw.Task(lambda x: x, read=[cache.put(np.arange(COUNT))])])
    numbered(cache, 20)
    cache.close()
    assert (kept == np.arange(COUNT)).all()
    with pytest.raises(tw.AccessError, match="closed"):
        cache.zeros(1)


def test_escaped_arrays_that_fill_the_budget_are_named_as_the_cause(cache):
    blocks = numbered(cache, 9)
    with pytest.raises(tw.ResourceError, match="1 MiB of the budget of 1 MiB is pinned"):
        cache.run(tw.Task(lambda x: x, read=[it]) for it in blocks)
    assert firsts(cache, blocks) == list(range(9))


def test_arrays_in_a_dead_cycle_do_not_fill_the_budget(cache):
    def knot(x):
        cycle = [x]
        cycle.append(cycle)

    gc.disable()
    try:
        assert len(cache.run(tw.Task(knot, read=[it]) for it in numbered(cache, 20))) == 20
    finally:
        gc.enable()


def test_a_block_is_freed_with_its_last_reference(cache):
    for _ in range(10):
        blocks = numbered(cache, 6)
        firsts(cache, blocks)
        watched = weakref.ref(blocks[0])
        del blocks
    stats = cache.stats()
    assert (watched(), stats.used_bytes, stats.bytes_out) == (None, 0, 0)


@pytest.mark.parametrize("failure", [KeyError, KeyboardInterrupt])
def test_an_exception_releases_the_pins_of_its_task_and_keeps_its_writes(cache, failure):
    blocks = numbered(cache, 16)

    def fail(*arrays):
        arrays[0][0] = 50
        try:
            (lambda held: 1 // 0)(arrays)
        except ZeroDivisionError as error:
            raise failure from error

    with pytest.raises(failure) as caught:
        cache.run([tw.Task(fail, write=blocks[:8]), tw.Task(add, write=blocks[8], args=(1,))])
    assert (cache.stats().pinned_bytes, caught.type) == (0, failure)
    assert firsts(cache, blocks[::-1]) == [*range(15, 0, -1), 50]


def test_the_tasks_before_an_error_in_the_iterable_still_run(cache):
    (block,) = numbered(cache, 1)
    with pytest.raises(ZeroDivisionError):
        cache.run(tw.Task(add, write=[block], args=(6 // n,)) for n in (3, 2, 0, 1))
    assert cache.get(block)[0] == 5


def test_tasks_may_use_the_cache_themselves(cache):
    blocks = numbered(cache, 20)

    def outer(x, index):
        return x[0] + firsts(cache, [blocks[-index]])[0] + cache.get(cache.put(x))[0]

    results = cache.run(tw.Task(outer, [it], args=(i,)) for i, it in enumerate(blocks))
    assert results == [2 * index + -index % 20 for index in range(20)]


@pytest.mark.parametrize("carrier", ["argument", "default", "block"])
def test_reading_ahead_holds_little_of_what_tasks_carry(tmp_path, carrier):
    made, lags = itertools.count(1), []

    def make(cache):
        data, ran = np.ones(MIB, np.uint8), next(made)
        lags.append(ran - len(done))
        if carrier == "block":
            return tw.Task(lambda x: done.append(1), read=[cache.put(data)])
        if carrier == "default":
            return tw.Task(lambda held=data: done.append(1))
        return tw.Task(lambda _: done.append(1), args=({"batch": [data]},))

    with tw.Cache("16MiB", spill_dir=tmp_path) as cache:
        done = []
        cache.run(make(cache) for _ in range(100))
        assert cache.stats().bytes_out == 0
    assert 1 < max(lags) <= 9


def test_a_task_that_can_never_fit_states_the_smallest_budget(cache, tmp_path):
    shapes = [100_001, 70_000]
    before = cache.stats()
    with pytest.raises(tw.ResourceError, match="smallest budget") as refusal:
        cache.run([tw.Task(print, read=[cache.zeros(it) for it in shapes])])
    assert cache.stats().misses == before.misses
    least = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
    with tw.Cache(least, spill_dir=tmp_path) as exact:
        assert exact.run([tw.Task(lambda *_: 1, read=[exact.zeros(it) for it in shapes])]) == [1]
    with tw.Cache(least - 1) as short, pytest.raises(tw.ResourceError):
        short.run([tw.Task(print, read=[short.zeros(it) for it in shapes])])
    with pytest.raises(tw.ResourceError, match=f"would do is {2**43} bytes"):
        cache.zeros((MIB, MIB))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 0}, ValueError, "budget of 0 bytes"),
        ({"budget": -1}, ValueError, "negative"),
        ({"budget": "lots"}, ValueError, "not a size"),
        ({"budget": 1.5}, TypeError, "budget must be"),
        ({"budget": "1PiB"}, tw.ResourceError, "of memory is available"),
        ({"device": "tpu"}, ValueError, "tpu"),
        ({"host_budget": "1MiB"}, ValueError, "host_budget is for a cache on a GPU"),
        ({"spill_dir": os.devnull}, tw.Error, "spill file in .*null"),
        *(
            ({"watermarks": wrong}, ValueError, "watermarks must be two whole percentages")
            for wrong in [(95, 80), (0, 95), (80, 101), (0.8, 0.95), (80,), 90, (1, 2, 3)]
        ),
    ],
)
def test_wrong_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        tw.Cache(**{"budget": "1MiB"} | options)


def test_wrong_tasks_are_refused_by_name(cache):
    with pytest.raises(TypeError, match="each item of read must be a Block"):
        tw.Task(print, read=[np.ones(3)])
    with pytest.raises(TypeError, match="args must be a tuple"):
        tw.Task(print, args="abc")
    with pytest.raises(TypeError, match="each task must be a Task"):
        cache.run([print])
    with pytest.raises(TypeError, match="Python objects"):
        cache.put([object()])
    with tw.Cache("1MiB") as other, pytest.raises(ValueError, match="another cache's"):
        cache.run([tw.Task(print, read=[other.zeros(1)])])


def test_watermarks_are_a_setting_of_the_process_that_a_cache_may_override(spawn):
    def marks():
        first = tw.Cache("1MiB").stats().watermark
        tw.configure(watermarks=(50, 60))
        try:
            tw.configure(watermarks=(70, 60))
        except ValueError:
            own = tw.Cache("1MiB", watermarks=np.array([10, 20]))
            return first, tw.Cache("1MiB").stats().watermark, own.stats().watermark

    assert spawn()(marks) == (95, 60, 20)
    assert spawn(env={"TENSORWEIR_WATERMARKS": " 70%, 90% "})(marks) == (90, 60, 20)
    with pytest.raises(ValueError, match="TENSORWEIR_WATERMARKS"):
        spawn(env={"TENSORWEIR_WATERMARKS": "90,70"})(marks)
