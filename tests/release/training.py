"""The runs that releases saved with ``overbrim.save``. To change a model voids its checkpoints."""

import copy
from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import overbrim

WIDTH, VOCABULARY, SAVED_STEPS, STEPS, LR = 12, 19, 2, 4, 1e-2
EXTRA = {"step": SAVED_STEPS, "seen": (1, 2.5, "three")}
# A checkpoint holds only a digest of these when they are quantized.
ADAPTED_MATRIX = "base_layer.weight"


def _plan(words, *, ranks=1, optimizer="adamw", trained="all", **more):
    config = dict(zip(("precision", "state", "weights"), words.split(), strict=True)) | more
    return {"ranks": ranks, "optimizer": optimizer, "trained": trained, "config": config}


# What the next release will save. A release's folder keeps its own copy of these.
CHECKPOINTS = {
    "adamw-fp32": _plan("fp32 device resident"),
    "adamw-bf16": _plan("bf16 host streamed", ranks=2),
    "frozen-bf16": _plan("bf16 device resident", trained="last block"),
    "muon": _plan("fp32 host resident", optimizer="muon"),
    "generic": _plan("fp32 host streamed", ranks=2, optimizer="generic"),
    "nf4-fp32": _plan("fp32 host streamed", trained="adapters", quantize="nf4"),
    "nf4-bf16": _plan("bf16 device resident", trained="adapters", quantize="nf4"),
}


def fill(named_parameters, seed):
    """RandomState's numbers are the same on every machine and in every version. Torch's are not."""
    numbers = np.random.RandomState(seed)
    for name, param in named_parameters:
        values = numbers.randint(-(2**20), 2**20, param.shape) / 2**20 / np.sqrt(WIDTH)
        param.detach().copy_(torch.from_numpy(values + name.endswith("norm.weight")))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens))).float()
        targets = (3 * tokens + 1) % VOCABULARY
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Slowing(torch.optim.Optimizer):
    """A generic optimizer, whose step count is an attribute that ``state_dict`` leaves out."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for p in group["params"]:
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                average.lerp_(p.grad, 0.25)
                p -= group["lr"] / self.steps * average / (average.norm() + 0.1)


def _model(plan, seed):
    model = TiedModel()
    if plan["trained"] == "last block":
        model.requires_grad_(False).blocks[-1].requires_grad_(True)
    elif plan["trained"] == "adapters":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up", "down"]))
    fill(model.named_parameters(), seed)
    # Adapters load only onto the base that they were trained on.
    fill((each for each in model.named_parameters() if each[0].endswith(ADAPTED_MATRIX)), 0)
    return model


def _optimizers(plan, model, lr):
    def adamw(params):
        # A large eps, or Adam would blow up the rounding of gradients that are nearly zero.
        return torch.optim.AdamW(params, lr, eps=1e-2, weight_decay=0.1)

    params = [param for param in model.parameters() if param.requires_grad]
    if plan["optimizer"] == "muon":
        matrices = [param for param in model.blocks.parameters() if param.ndim == 2]
        return [adamw([p for p in params if p not in {*matrices}]), torch.optim.Muon(matrices, lr)]
    return [adamw(params) if plan["optimizer"] == "adamw" else Slowing(params, 20 * lr)]


def _prepared(plan, seed, lr):
    model = _model(plan, seed)
    config = overbrim.Config(chunk_size=8 * WIDTH * WIDTH, timeout=60, **plan["config"])
    return overbrim.prepare(model, _optimizers(plan, model, lr), config)


def _train(model, optimizers, steps, rank=0, ranks=1):
    """A step's batch is the same on any number of ranks."""
    for step in steps:
        tokens = torch.from_numpy(
            np.random.RandomState(100 * step).randint(VOCABULARY, size=(4, 8))
        )
        model(tokens.long().chunk(ranks)[rank]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def flat(tensors):
    """A copy, so it does not follow the model."""
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def weights_of(model):
    state, names = model.state_dict(), dict(model.named_parameters())
    return flat(state[name] for name in names if not name.endswith(ADAPTED_MATRIX))


def snapshot(model, optimizers):
    """The weights, and each optimizer's state and numeric settings, as flat tensors."""
    found = {"weights": weights_of(model)}
    for position, optimizer in enumerate(optimizers):
        saved, states, settings = optimizer.state_dict(), defaultdict(list), defaultdict(list)
        for _, state in sorted(saved["state"].items()):
            for key, tensor in state.items():
                states[key].append(tensor)
        for group in saved["param_groups"]:
            for key in group.keys() & {"lr", "eps", "betas", "momentum", "weight_decay"}:
                settings[key].append(group[key])
        found |= {f"{position}.{key}": flat(tensors) for key, tensors in states.items()}
        found |= {f"{position}.{k}": torch.tensor(v, dtype=float) for k, v in settings.items()}
    return found


def save(plan, path):
    """Train, save, and return a snapshot of what was saved."""
    model, optimizers = _prepared(plan, seed=0, lr=LR)
    _train(model, optimizers, range(SAVED_STEPS), *_place())
    overbrim.save(path, model, optimizers, extra=EXTRA)
    return snapshot(model, optimizers)


def resume(plan, path):
    """Load into a run with other weights and another rate, and train on.

    Return a snapshot after the load, the last weights, and those of plain PyTorch in fp32.
    """
    model, optimizers = _prepared(plan, seed=1, lr=LR / 3)
    assert overbrim.load(path, model, optimizers) == EXTRA
    loaded = snapshot(model, optimizers)

    plain = _model(plan, seed=1)
    plain.load_state_dict(model.state_dict())
    plain_optimizers = _optimizers(plan, plain, LR)
    for theirs, ours in zip(plain_optimizers, optimizers, strict=True):
        theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
        if isinstance(theirs, Slowing):
            theirs.steps = SAVED_STEPS
    _train(plain, plain_optimizers, range(SAVED_STEPS, STEPS))
    _train(model, optimizers, range(SAVED_STEPS, STEPS), *_place())
    return loaded, weights_of(model), weights_of(plain)
