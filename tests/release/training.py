"""The runs that releases record. To change the model, the data or the loop voids every record."""

import dataclasses
import hashlib
import tempfile
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import overbrim

WIDTH, VOCABULARY, STEPS, SAVED_STEPS, LR = 12, 19, 4, 2, 1e-2
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS = {
    # A large eps, or Adam would blow up the rounding of gradients that are nearly zero.
    "adamw": lambda params: torch.optim.AdamW(params, LR, eps=1e-2, weight_decay=0.1),
    "adam": lambda params: torch.optim.Adam(params, LR, eps=1e-2, weight_decay=0.1),
    "sgd": lambda params: torch.optim.SGD(params, 5 * LR, momentum=0.9),
}
# Later fields of Config, with the values that sum 16-bit micro-batches as 0.1 did.
ACCUMULATION_OF_0_1 = {"gradients": "working"}


def _plan(words, *, ranks=1, accumulate=1, clip=None, optimizer="adamw", moments="fp32"):
    fields = "precision", "state", "weights", "activations"
    config = dict(zip(fields, words.split(), strict=True)) | {"moments": moments}
    loop = {"ranks": ranks, "accumulate": accumulate, "clip": clip, "optimizer": optimizer}
    return loop | {"config": config}


# What the next record will hold. A release's folder keeps its own copy of these.
PLANS = {
    "fp32-auto": _plan("fp32 auto auto auto"),
    "fp32-device": _plan("fp32 device resident keep", accumulate=2, clip=0.5),
    "fp32-host": _plan("fp32 host streamed recompute", accumulate=2, optimizer="adam"),
    "fp32-disk": _plan("fp32 disk streamed offload", clip=0.5),
    "fp32-sgd": _plan("fp32 host resident keep", accumulate=2, clip=0.5, optimizer="sgd"),
    "fp32-int8": _plan("fp32 device streamed keep", moments="int8"),
    "bf16-device": _plan("bf16 device resident keep"),
    "bf16-host": _plan("bf16 host streamed offload", clip=0.5),
    "bf16-accumulated": _plan("bf16 host resident recompute", accumulate=3, clip=0.5),
    "bf16-disk-int8": _plan("bf16 disk streamed keep", moments="int8"),
    "bf16-sgd": _plan("bf16 device resident keep", optimizer="sgd"),
    "fp16-device": _plan("fp16 device resident keep"),
    "fp16-accumulated": _plan("fp16 host streamed recompute", accumulate=2, clip=0.5),
    "two-fp32-device": _plan("fp32 device resident keep", ranks=2, accumulate=2, clip=0.5),
    "two-fp32-disk-sgd": _plan("fp32 disk streamed recompute", ranks=2, optimizer="sgd"),
    "two-bf16-int8": _plan("bf16 host resident keep", ranks=2, moments="int8"),
    "two-bf16-accumulated": _plan("bf16 host streamed offload", ranks=2, accumulate=2, clip=0.5),
    "two-fp16": _plan("fp16 device streamed keep", ranks=2, clip=0.5),
}
CHECKPOINTS = {
    "fp32-one-rank": _plan("fp32 device resident keep"),
    "fp32-two-ranks": _plan("fp32 host streamed keep", ranks=2),
    "int8-one-rank": _plan("fp32 host streamed keep", moments="int8"),
    "int8-two-ranks": _plan("fp32 device resident keep", ranks=2, moments="int8"),
}
EXTRA = {"step": SAVED_STEPS, "seen": (1, 2.5, "three")}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class TiedModel(nn.Module):
    def __init__(self, width, seed):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        # RandomState's numbers are the same on every machine and in every version. Torch's are not.
        numbers = np.random.RandomState(seed)
        for name, param in self.named_parameters():
            values = numbers.randint(-(2**20), 2**20, param.shape) / 2**20 / np.sqrt(width)
            param.detach().copy_(torch.from_numpy(values + name.endswith("norm.weight")))

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens))).float()
        targets = (3 * tokens + 1) % VOCABULARY
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def _batch(step, micro_batch):
    """This rank's share of a batch that is the same on any number of ranks."""
    rank, count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tokens = np.random.RandomState(100 * step + micro_batch).randint(VOCABULARY, size=(4, 8))
    return torch.from_numpy(tokens).long().chunk(count)[rank].to(_device())


def _flat(tensors):
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def _weights(model):
    state = model.state_dict()
    assert model.head.weight is model.embedding.weight
    return _flat(state[name] for name, _ in model.named_parameters())


@contextmanager
def _one_thread():
    """Sums depend on how many threads share them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _prepared(plan, width=WIDTH, seed=0):
    options = {"chunk_size": 8 * width * width, "timeout": 60} | plan["config"]
    if options["precision"] != "fp32" and plan["accumulate"] > 1:
        known = {field.name for field in dataclasses.fields(overbrim.Config)}
        options = {k: v for k, v in ACCUMULATION_OF_0_1.items() if k in known} | options
    with _one_thread(), tempfile.TemporaryDirectory() as folder:
        if options["state"] == "disk":
            options["disk_dir"] = folder
        model = TiedModel(width, seed)
        optimizer = OPTIMIZERS[plan["optimizer"]](model.parameters())
        yield overbrim.prepare(model, optimizer, overbrim.Config(**options))


def _steps(plan, model, optimizer, steps):
    losses, norms = [], []
    for step in steps:
        for micro_batch in range(plan["accumulate"]):
            losses.append(model(_batch(step, micro_batch)))
            if plan["config"]["precision"] == "fp16":
                optimizer.backward(losses[-1] / plan["accumulate"])
            else:
                (losses[-1] / plan["accumulate"]).backward()
        if plan["clip"]:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), plan["clip"]))
        optimizer.step()
        optimizer.zero_grad()
    result = {"losses": _flat(losses), "weights": _weights(model)}
    return result | ({"norms": _flat(norms)} if norms else {})


def train(plan, width=WIDTH):
    with _prepared(plan, width) as (model, optimizer):
        return _steps(plan, model, optimizer, range(STEPS))


def save(plan, path):
    with _prepared(plan) as (model, optimizer):
        weights = _steps(plan, model, optimizer, range(SAVED_STEPS))["weights"]
        overbrim.save(path, model, optimizer, extra=EXTRA)
        return {"weights": weights}


def resume(plan, path):
    """Load into a model with other weights, and take two more steps."""
    with _prepared(plan, seed=1) as (model, optimizer):
        assert overbrim.load(path, model, optimizer) == EXTRA
        loaded = {"loaded": _weights(model)}
        return loaded | _steps(plan, model, optimizer, range(SAVED_STEPS, SAVED_STEPS + 2))


def on_ranks(ranks, count, function, *args):
    """Join the ranks' results: each has losses of its own, and all must agree on the rest."""
    results = [function(*args)] if count == 1 else ranks(count).run(function, *args)
    joined = dict(results[0])
    for key in joined:
        if key == "losses":
            joined[key] = torch.stack([result[key] for result in results])
        else:
            assert all(torch.equal(result[key], joined[key]) for result in results), key
    return joined


def fingerprint(precision):
    """A hash of plain PyTorch's arithmetic here: on this model, and in long sums."""
    digest = hashlib.sha256()
    with _one_thread():
        # Masters and updates are fp32 in every precision.
        for dtype in dict.fromkeys([torch.float32, DTYPES[precision]]):
            for optimizer in OPTIMIZERS.values():
                digest.update(_plain_run(dtype, optimizer).numpy().tobytes())
    return digest.hexdigest()[:16]


def _plain_run(dtype, make_optimizer):
    masters, working = (TiedModel(WIDTH, 0).to(_device()) for _ in range(2))
    working.to(dtype)
    optimizer, seen = make_optimizer(masters.parameters()), []
    for step in range(STEPS):
        working.load_state_dict(masters.state_dict())
        for rows in (4, 2):  # The shapes of one rank and of two.
            loss = working(_batch(step, 0)[:rows])
            grads = torch.autograd.grad(loss, list(working.parameters()))
            whole = torch.cat([grad.flatten() for grad in grads])
            seen += [loss, whole, whole.sum(), torch.linalg.vector_norm(whole, dtype=torch.float32)]
        for master, grad in zip(masters.parameters(), grads, strict=True):
            master.grad = grad.float()
        seen.append(nn.utils.clip_grad_norm_(masters.parameters(), 0.5))
        optimizer.step()
    return _flat([*seen, *masters.parameters()])
