"""Ranks that die, exit, or live on different hosts. Each test uses up its processes."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import moe
import tensorweir as tw
from harness import PROMPT_S, here, ip
from moe import Case
from ranks import Ranks, children_on_one_host

LARGE = Case(tokens=(2000, 1, 900), hidden=512)


def forward(exchange, case=LARGE):
    rank, ranks = exchange.scope.rank, exchange.scope.ranks
    y = moe.layer(exchange, *case.batch(rank))
    return torch.equal(y, moe.expected_output(case, rank, ranks))


def test_a_killed_rank_is_named_by_all_the_others_whatever_they_are_doing():
    def set_up():
        here.scopes = [tw.torch.ExpertScope(transports=[it]) for it in ("shm", "tcp") * 3]
        here.exchanges = [LARGE.exchange(scope) for scope in here.scopes]
        assert all(forward(exchange, Case(hidden=512)) for exchange in here.exchanges)

    def call_in(*scopes):
        from concurrent.futures import ThreadPoolExecutor

        def work(exchange):
            while True:
                moe.layer(exchange, *LARGE.batch(exchange.scope.rank))

        def call(index):
            with pytest.raises(tw.PeerLostError, match="rank 1 is gone"):
                work(here.exchanges[index])
            return time.monotonic()

        with ThreadPoolExecutor(len(scopes)) as threads:
            return max(threads.map(call, scopes))

    with Ranks(children_on_one_host(3)) as ranks:
        ranks(set_up)
        first, victim, last = ranks.children
        # In scopes 0 and 1 all are busy. In 2 and 3 the victim has posted, and rank 2 is late. In
        # 4 and 5 the victim is late.
        first.start(call_in, 0, 1, 2, 3, 4, 5)
        victim.start(call_in, 0, 1, 2, 3)
        last.start(call_in, 0, 1, 4, 5)
        time.sleep(1)
        victim.kill()
        killed = time.monotonic()
        # It takes under a second on an idle machine.
        assert max(first.result(), last.result()) - killed < PROMPT_S
        assert first.exit() == 0
        last(call_in, 0, 2, 3)
        assert last.exit() == 0


def test_ranks_may_exit_at_once_and_in_any_way_while_another_is_slow():
    def finish(way):
        rank = dist.get_rank()
        if way == "before":
            dist.destroy_process_group()
        for exchange in here.exchanges:
            routed = exchange.dispatch(*LARGE.batch(rank))
            here.rows = moe.run_experts(exchange, routed)
            time.sleep(0.2 * (way == "last"))
            y = exchange.combine(here.rows, routed)
            if way == "after":
                exchange.scope.close()
        if way == "abruptly":
            os._exit(0)
        if way == "after":
            dist.destroy_process_group()
        return torch.equal(y, moe.expected_output(LARGE, rank, 4))

    def set_up():
        options = [{"transports": ["tcp"]}, {}]
        here.exchanges = [LARGE.exchange(tw.torch.ExpertScope(**its)) for its in options]

    with Ranks(children_on_one_host(4)) as ranks:
        ranks(set_up)
        last, *early, abrupt = ranks.children
        for child, way in zip(ranks.children, ["last", "before", "after", "abruptly"], strict=True):
            child.start(finish, way)
        for child in early:
            assert child.result()
            assert child.exit() == 0
        assert last.result()
        assert [abrupt.exit(), last.exit()] == [0, 0]


def test_a_group_on_two_hosts_finds_its_addresses_and_mixes_its_paths(spawn_host):
    near, far = spawn_host(), spawn_host()
    neighbour = spawn_host(beside=near)
    for host in near, far:
        # As a container bridge would be: first in the list, and with one address on every host.
        host(ip, "link add bridge0 type veth peer name bridge1")
        host(ip, "address add 198.51.100.1/24 dev bridge0")
        host(ip, "link set bridge0 up")
    near(ip, f"link add wire type veth peer name wire netns {far.pid}")
    for host, address in (near, "192.0.2.1"), (far, "192.0.2.2"):
        host(ip, f"address add {address}/24 dev wire")
        host(ip, "link set wire up")
    children = [near, far, neighbour]
    for child in children:
        child(lambda: os.environ.update(GLOO_SOCKET_IFNAME="wire", OMP_NUM_THREADS="1"))

    def run(hints):
        for name in "GLOO_SOCKET_IFNAME", "MASTER_ADDR":
            os.environ.pop(name, None)
        os.environ.update(hints)
        with tw.torch.ExpertScope() as scope:
            return moe.check_case(scope, Case(tokens=(2000, 50, 900), hidden=512))[1]

    with Ranks(children) as ranks:
        for hints in [
            {},
            {"MASTER_ADDR": "192.0.2.1"},
            {"MASTER_ADDR": "127.0.0.1"},
            {"GLOO_SOCKET_IFNAME": "wire"},
        ]:
            paths = ranks(run, hints)
            assert paths == [[None, "tcp", "shm"], ["tcp", None, "tcp"], ["shm", "tcp", None]]
