"""Awaiting transfers and notifications, with one descriptor for each event loop and no thread."""

import asyncio
import itertools
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from . import _native

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Work(Protocol[T_co]):
    def _poll(self, bell: _native.Bell, token: int, /) -> bool: ...
    def cancel(self) -> None: ...
    def wait(self) -> T_co: ...


class _Waiters:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.bell.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_tokens = itertools.count()
_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = (
    weakref.WeakKeyDictionary()
)


async def _until(poll: Callable[[_native.Bell, int], T]) -> T:
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    token = next(_tokens)
    try:
        while not (result := poll(waiters.bell, token)):
            waiters.futures[token] = loop.create_future()
            await waiters.futures[token]
    finally:
        waiters.futures.pop(token, None)
    return result


async def finish(transfer: _Work[T]) -> T:
    """`await transfer`. Cancelling the task cancels the transfer."""
    try:
        await _until(transfer._poll)
    except asyncio.CancelledError:
        transfer.cancel()
        raise
    return transfer.wait()


async def notifications(
    engine: _native.Engine, timeout: float | None
) -> list[_native.Notification]:
    """`Engine.notifications_async`."""
    try:
        async with asyncio.timeout(timeout):
            return await _until(engine._poll)
    except TimeoutError:
        return []
