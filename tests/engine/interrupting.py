"""Real Ctrl-Cs at random moments, each followed by a save.

``python -m tests.engine.interrupting 2000`` runs many.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter

import torch
from torch import nn

import overbrim
from tests.support.training import PLANS, STREAMED, adamw

CONFIGS = [
    STREAMED | {"precision": "bf16"},
    STREAMED | {"precision": "fp32"},
    PLANS["host-resident"] | {"precision": "bf16"},
    PLANS["device-resident"] | {"precision": "fp32"},
]


def build(options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    tight = options["weights"] == "streamed" and not torch.cuda.is_available()
    budget = {"device_memory": 2400 if options["precision"] == "fp32" else 1200} if tight else {}
    return overbrim.prepare(
        model, adamw(model), overbrim.Config(chunk_size=64, **options, **budget)
    )


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 8)).float().sin().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def steps_taken(optimizer):
    return int(optimizer.state_dict()["state"][0]["step"])


def assert_at_a_step(pair, reference):
    while steps_taken(reference[1]) < steps_taken(pair[1]):
        step(*reference)
    for ours, right in zip(pair, reference, strict=True):
        torch.testing.assert_close(ours.state_dict(), right.state_dict(), rtol=0, atol=0)


def interrupt(count, options, folder):
    """One run goes on through all of them. Every other save is made by the handler itself."""
    outcomes, draw = Counter(), random.Random(0)
    pair, reference, resumed = build(options), build(options), build(options)
    for each in (pair, reference, pair, reference):
        started = time.perf_counter()
        step(*each)
    seconds = time.perf_counter() - started

    def save():
        try:
            overbrim.save(folder, *pair)
            outcomes["saved"] += 1
        except overbrim.OverbrimError:
            outcomes["refused"] += 1

    def save_and_stop(*_):
        save()
        raise KeyboardInterrupt

    overbrim.save(folder, *pair)
    previous, interval = signal.getsignal(signal.SIGINT), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for trial in range(count):
            signal.signal(signal.SIGINT, save_and_stop if trial % 2 else signal.default_int_handler)
            timer = threading.Timer(draw.uniform(0, seconds), os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                for _ in range(200):  # Python drops an exception that is raised in a finalizer.
                    step(*pair)
            except KeyboardInterrupt:
                pass
            timer.join()
            if not trial % 2:
                save()
            overbrim.load(folder, *resumed)
            assert_at_a_step(resumed, reference)
    finally:
        signal.signal(signal.SIGINT, previous)
        sys.setswitchinterval(interval)
    return outcomes


if __name__ == "__main__":
    torch.set_num_threads(1)
    for options in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            print(options, dict(interrupt(int(sys.argv[1]) // len(CONFIGS), options, folder)))
