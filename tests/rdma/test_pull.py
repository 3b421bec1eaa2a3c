"""Weight sync over RDMA, with the core's own classes, since torch is slow to start here."""

import numpy as np
import pytest

import tensorweir as tw
from harness import PATIENCE_S, RDMA, RDMA_POOL, RDMA_STAGED, here, noise

ROWS, COLUMNS = 64, 8192


@pytest.mark.parametrize("way", [RDMA, RDMA_POOL, RDMA_STAGED], ids=lambda way: way.name)
def test_a_worker_pulls_its_columns_from_two_ranks_step_after_step(spawn, way):
    def rows(rank, version):
        return noise(ROWS * COLUMNS, 2 * version + rank).reshape(ROWS, COLUMNS)

    def publish(rank):
        here.tensor = here.way.place(rows(rank, 0))
        given = [("w", here.tensor, tw._native.Placement.slice((rank * ROWS, 0), None))]
        here.published = tw._native.Published(here.engine, given, 0)
        return here.published.manifest

    def step(rank, version):
        here.published.begin(version)
        here.tensor[...] = rows(rank, version)
        here.published.finish()

    def pull(manifests):
        target = here.way.place(np.zeros((2 * ROWS, 1000), "uint8"))
        given = [("w", target, tw._native.Placement.slice((0, 24), None))]
        started = tw._native.Puller(manifests).pull(here.engine, given, 0, None)
        return started.wait(PATIENCE_S), started.paths, np.array(target)

    *ranks, worker = (spawn().open_engine(way, nics=[f"rxe{n}"]) for n in range(3))
    manifests = [child(publish, rank) for rank, child in enumerate(ranks)]
    for version in 1, 2:
        for rank, child in enumerate(ranks):
            child(step, rank, version)
        found, paths, target = worker(pull, manifests)
        assert (found, paths) == (version, ["rdma"])
        assert np.array_equal(target, np.vstack([rows(0, version), rows(1, version)])[:, 24:1024])
    ranks[1].kill()
    with pytest.raises(tw.PeerLostError):
        worker(pull, manifests)
