"""Small collectives over Unix sockets, for the tests that sweep many cases on CPU ranks.

gloo passes each collective through three threads and a handshake, whatever its size, and with tiny
models that is most of a test's time. Here it is one send and one receive for each peer, on the
calling thread. Overbrim's own code, ``Group`` included, runs unchanged.
"""

import ctypes
import functools
import secrets
import socket
import struct
from unittest import mock

import torch
import torch.distributed as dist

# Larger tensors go through gloo. These fit in a socket's buffer, so all ranks can send first.
MOST_BYTES = 64 << 10
_Gloo = dist.ProcessGroupGloo


def with_socket_groups(function, /, *args, **kwargs):
    """Call ``function``. Models that it prepares use sockets; torch's own groups stay on gloo."""
    with mock.patch.object(dist, "ProcessGroupGloo", SocketBackend):
        return function(*args, **kwargs)


class _Finished:
    """The ``Work`` of a collective that has ended. As with gloo, ``wait`` raises its error."""

    def __init__(self, error=None):
        self.error = error

    def is_completed(self):
        return True

    def wait(self):
        if self.error is not None:
            raise RuntimeError(self.error)


class SocketBackend:
    """The methods of ``ProcessGroupGloo`` that ``Group`` calls."""

    def __init__(self, store, rank, size, timeout):
        self.rank, self.size, self.peers = rank, size, {}
        self._connect_gloo = functools.partial(_Gloo, store, rank, size, timeout)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            server.bind(address := f"\0overbrim-tests-{secrets.token_hex(8)}")
            server.listen(size)
            server.settimeout(timeout.total_seconds())
            store.set(f"socket/{rank}", address)
            for lower in range(rank):
                self.peers[lower] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self.peers[lower].connect(store.get(f"socket/{lower}"))
                self.peers[lower].send(bytes([rank]))
            while len(self.peers) < size - 1:
                peer = server.accept()[0]
                self.peers[peer.recv(1)[0]] = peer
        # The kernel's time-out, since Python's adds a poll to each call.
        limit = struct.pack("ll", int(timeout.total_seconds()), timeout.microseconds)
        for peer in self.peers.values():
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def __del__(self):
        for peer in self.peers.values():
            peer.close()

    @functools.cached_property
    def gloo(self):
        """All ranks reach their first large collective together, and connect there."""
        return self._connect_gloo()

    def __getattr__(self, name):
        if name not in ("all_gather_single", "_allgather_base"):  # Only large tensors come here.
            raise AttributeError(name)
        return getattr(self.gloo, name)

    def alltoall_base(self, received, sent, *equal_splits):
        assert received.is_contiguous() and received.nbytes == sent.nbytes <= MOST_BYTES
        data, each = _read(sent), sent.nbytes // self.size
        parts = [data[rank * each : (rank + 1) * each] for rank in range(self.size)]
        return self._exchange("all-to-all", parts, received, b"".join)

    def allreduce(self, tensors):
        (tensor,) = tensors
        if not 0 < tensor.nbytes <= MOST_BYTES:
            return self.gloo.allreduce(tensors)

        def add(parts):
            terms = (torch.frombuffer(bytearray(part), dtype=tensor.dtype) for part in parts)
            return _read(functools.reduce(torch.add, terms))

        return self._exchange(f"sum of {tensor.dtype}", [_read(tensor)] * self.size, tensor, add)

    def broadcast(self, tensor, root):
        if tensor.nbytes > MOST_BYTES:
            return self.gloo.broadcast(tensor, root)
        parts = [_read(tensor)] * self.size
        return self._exchange(f"broadcast from {root}", parts, tensor, lambda parts: parts[root])

    def _exchange(self, kind, parts, into, combine):
        """Swap ``parts[r]`` with each rank r, and write ``combine`` of the results to ``into``."""
        label = f"{kind}, {into.nbytes} bytes:".encode()
        try:
            for rank, peer in self.peers.items():
                peer.send(label + parts[rank])
            for rank, peer in self.peers.items():
                message = peer.recv(len(label) + len(parts[rank]))
                if not message.startswith(label):
                    return _Finished(f"rank {rank} left, or did not join the {kind}")
                parts[rank] = message[len(label) :]
        except BlockingIOError:
            return _Finished(f"Timed out in the {kind}")
        except OSError as error:
            return _Finished(str(error))
        ctypes.memmove(into.data_ptr(), combine(parts), into.nbytes)
        return _Finished()


def _read(tensor):
    assert tensor.is_contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
