"""Paged KV transfer: a decode process pulls each request's blocks from a prefill process.

Run it with `python examples/kv_transfer.py`.
"""

import hashlib
import multiprocessing
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import numpy.typing as npt

import tensorweir as tw

LAYERS = 32
BLOCKS = 256
BLOCK_SHAPE = (2, 16, 4, 64)  # keys and values, tokens, heads, head size
REQUESTS = 5
BLOCKS_PER_REQUEST = 128

Cache = list[npt.NDArray[np.float16]]
Indices = npt.NDArray[np.int64]


@dataclass
class Request:
    """What prefill tells decode. The handle is a secret, so it needs a private channel."""

    name: str
    handle: tw.Handle
    blocks: Indices
    digest: bytes


def make_cache() -> Cache:
    """One tensor for each layer, in pool memory, which a peer on this host copies only once."""
    return [tw.empty((BLOCKS, *BLOCK_SHAPE), "float16", name="kv_cache") for _ in range(LAYERS)]


def digest(cache: Cache, blocks: Indices) -> bytes:
    hasher = hashlib.sha256()
    for layer in cache:
        hasher.update(layer[blocks].data)
    return hasher.digest()


def prefill(pipe: Connection) -> None:
    """Computes each request's blocks, and lends them until decode says that it has them."""
    cache, random = make_cache(), np.random.default_rng(1)
    with tw.Engine() as engine, engine.register(cache, name="kv_cache") as region:
        for number in range(REQUESTS):
            name, blocks = f"request {number}", random.permutation(BLOCKS)[:BLOCKS_PER_REQUEST]
            for layer in cache:
                layer[blocks] = random.random((len(blocks), *BLOCK_SHAPE), np.float32)

            # Once the grant is closed, no read through it can see the blocks' next contents.
            with region.grant() as grant:
                pipe.send(Request(name, grant.handle, blocks, digest(cache, blocks)))
                if [note.payload for note in engine.notifications(timeout=30)] != [name.encode()]:
                    sys.exit(f"decode did not take {name}")
            # Wait until decode has checked them, so that only the transfer runs while it is timed.
            pipe.recv()


def decode(pipe: Connection) -> None:
    """Pulls each request's blocks, of every layer, into free blocks of its own cache."""
    cache, random = make_cache(), np.random.default_rng(2)
    with tw.Engine() as engine:
        for _ in range(REQUESTS):
            request: Request = pipe.recv()
            free = random.permutation(BLOCKS)[: len(request.blocks)]

            start = time.perf_counter()
            blocks = tw.Blocks(cache[0][0].nbytes, remote=request.blocks, local=free)
            transfer = engine.read(request.handle, cache, blocks, notify=request.name.encode())
            transfer.wait()
            seconds = time.perf_counter() - start

            if digest(cache, free) != request.digest:
                sys.exit(f"the blocks of {request.name} differ from prefill's")
            print(
                f"{request.name}: {len(blocks)} blocks in each of {LAYERS} layers, "
                f"{transfer.nbytes >> 20} MiB over {transfer.path} in {seconds * 1e3:.1f} ms "
                f"({transfer.nbytes / seconds / 1e9:.2f} GB/s), all match"
            )
            usage = tw.usage()
            pipe.send(None)
        print(f"\n{usage}")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=prefill, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    decode(ours)
    child.join()
    sys.exit(child.exitcode)


if __name__ == "__main__":
    main()
