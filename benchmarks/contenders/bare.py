"""The baselines of bare.c: one copy for `pool`, a ring for `plain` and a socket for `tcp`."""

import ctypes
import os
import socket
import subprocess
import tempfile
import threading
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from contenders import Endpoint, Move
from workloads import MIB, SIDE_BYTES, Shape

RING_FILE_BYTES = 2 * MIB  # The ring and its counters.


class Bare(Endpoint):
    def __init__(self, setting: str, shape: Shape, owner: bool) -> None:
        self.c = _compile()
        self.memfd = os.memfd_create("bare")
        os.ftruncate(self.memfd, SIDE_BYTES if setting == "pool" else RING_FILE_BYTES)
        super().__init__(setting, shape, owner)

    def allocate(self, count: int, nbytes: int) -> list[torch.Tensor]:
        if self.setting != "pool":
            return super().allocate(count, nbytes)
        memory = (ctypes.c_char * (count * nbytes)).from_address(self._map(self.memfd))
        return list(torch.frombuffer(memory, dtype=torch.uint8).view(count, nbytes))

    def start(self) -> Any:
        self.c.bare_set_tensors(self.addresses.ctypes.data, len(self.addresses))
        if not self.owner:
            return None
        if self.setting == "tcp":
            listener = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
            return listener.getsockname()
        if self.setting == "plain":
            self.c.bare_use_ring(self._map(self.memfd))
            threading.Thread(target=self.c.bare_serve, daemon=True).start()
        return f"/proc/{os.getpid()}/fd/{self.memfd}"

    def connect(self, card: Any) -> None:
        if self.setting == "tcp":
            self._use_socket(socket.create_connection(card))
        elif self.setting == "plain":
            self.c.bare_use_ring(self._map(os.open(card, os.O_RDWR)))
        else:
            base = self._map(os.open(card, os.O_RDWR))
            self.remote_addresses = self.addresses - self.addresses[0] + base
            self.c.bare_use_mapping(self.remote_addresses.ctypes.data)

    def prepare(self, shape: Shape, direction: str) -> Move:
        run = self.c.bare_copy if self.setting == "pool" else self.c.bare_request
        write, size = direction == "write", shape.block_bytes
        return lambda remote, local: run(write, size, len(local), remote.tobytes(), local.tobytes())

    def _map(self, fd: int) -> int:
        return int(self.c.bare_map(fd, os.fstat(fd).st_size, self.setting == "pool"))

    def _accept(self, listener: socket.socket) -> None:
        self._use_socket(listener.accept()[0])
        self.c.bare_serve()

    def _use_socket(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.c.bare_use_socket(connection.detach())


def _compile() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "bare.so")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True
        )
        c = ctypes.CDLL(str(library))
    c.bare_map.argtypes = [c_int, c_size_t, c_int]
    c.bare_map.restype = c_void_p
    c.bare_set_tensors.argtypes = [c_void_p, c_size_t]
    c.bare_use_mapping.argtypes = c.bare_use_ring.argtypes = [c_void_p]
    c.bare_copy.argtypes = c.bare_request.argtypes = [c_int, c_size_t, c_size_t, c_char_p, c_char_p]
    return c
