"""Spawned ranks that many tests share, since starting one takes seconds."""

import gc
import multiprocessing
import os
import pickle
import random
import socket
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


def share_one_gpu(rank):
    """NCCL accepts two ranks on one GPU if it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def unused_port():
    """Below the range that the kernel hands out, so gloo cannot take it before a rank listens."""
    while True:
        port = random.SystemRandom().randrange(20_000, 29_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def forking_context():
    """Its processes come from a server that has done the slow imports, so they start at once."""
    context = multiprocessing.get_context("forkserver")
    # transformers may start CUDA as it is imported, which would spoil it for the children.
    modules = ["transformers.modeling_utils"] * (not torch.cuda.is_available())
    context.set_forkserver_preload([*modules, "tests.support.preload"])
    return context


def collect_and_freeze():
    """A dropped model's threads poll until it is collected. What is left is never walked again."""
    gc.collect()
    gc.freeze()


def collect_less_often():
    """Each test ends with a collection. On a GPU, garbage that waits would hold its memory."""
    if not torch.cuda.is_available():
        gc.set_threshold(10_000)


def _serve(rank, count, pipe):
    torch.set_num_threads(1)
    collect_less_often()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    share_one_gpu(rank)
    # Up to Transformers 5.17, a stock Trainer resumes onto "cpu:0", which torch.load does not know.
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    # As under torchrun. A FileStore polls, which would add sleeps of 10 ms to every prepare.
    port = pipe.recv() if rank else 0
    store = dist.TCPStore("127.0.0.1", port, count, is_master=rank == 0, wait_for_workers=False)
    if rank == 0:
        pipe.send(store.port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    while task := pickle.loads(pipe.recv_bytes()):
        function, args, kwargs = task
        try:
            reply = True, function(*args, **kwargs)
        except BaseException:
            reply = False, traceback.format_exc()
        # Plain pickle copies tensors, where a pipe would share their memory.
        pipe.send_bytes(pickle.dumps(reply))
        del task, function, args, kwargs, reply
        if torch.cuda.is_available():  # Garbage that was frozen would keep the GPU's memory.
            gc.collect(1)
        else:
            collect_and_freeze()
    dist.destroy_process_group()


class Ranks:
    """Processes that form one process group. A failure ends them all."""

    def __init__(self, count):
        spawn = torch.cuda.is_available()
        context = multiprocessing.get_context("spawn") if spawn else forking_context()
        self.pipes, self.processes, self.alive = [], [], True
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, count, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        port = self.pipes[0].recv()
        for pipe in self.pipes[1:]:
            pipe.send(port)

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank; return the results in rank order."""
        results, deadline = {}, time.monotonic() + 580
        try:
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"{function.__name__} hung"
                for pipe in ready:
                    passed, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert passed, f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close(grace=0)
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self, grace=10):
        if self.alive and grace:
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps(None))
        self.alive = False
        for process in self.processes:
            process.join(grace)
            process.kill()
