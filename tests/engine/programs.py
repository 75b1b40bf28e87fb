"""Random programs that use and edit weights, gradients and optimizer state.

The operations come from torch's own lists. ``python -m tests.engine.programs 0 20000`` runs many.
"""

import copy
import random
import sys
import warnings
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, vector_to_parameters

import overbrim
from tests.support.training import ALL_ON_DISK, PLANS, STATE_ON_DISK, prepare
from tests.support.training_cases import device

WIDTH = 4
ALL_PLANS = [*PLANS.values(), STATE_ON_DISK, ALL_ON_DISK]
if not torch.cuda.is_available():
    ALL_PLANS.append(PLANS["host-streamed"] | {"device_memory": 1200})
OPTIMIZERS = [
    lambda params: torch.optim.AdamW(params, 0.02, eps=0.1),
    lambda params: torch.optim.SGD(params, 0.05, momentum=0.5),
]
# Ways to call a method, given the tensor and another like it.
CALLS = [
    lambda x, y: (),
    lambda x, y: (y,),
    lambda x, y: (0.5,),
    lambda x, y: (0,),
    lambda x, y: (-1,),
    lambda x, y: (0, -1),
    lambda x, y: (-0.25, 0.25),
    lambda x, y: (y, 0.25),
    lambda x, y: (y, y),
    lambda x, y: (y > 0, 0.5),
    lambda x, y: (0, 1, 2),
    lambda x, y: (0, torch.tensor([1], device=y.device), y[:1]),
    lambda x, y: (0, torch.tensor([1], device=y.device), 0.5),
    lambda x, y: (x.shape,),
    lambda x, y: (x.shape, [1, WIDTH][: x.dim()]),
    lambda x, y: (torch.int32,),
]
# These need a GPU or another process, or free the memory that plain PyTorch goes on to read.
LEFT_OUT = (
    "cuda",
    "xpu",
    "ipu",
    "mtia",
    "pin_memory",
    "backward",
    "record_stream",
    "share_memory_",
)


def _methods():
    """Return the methods that write to a tensor, and those that return a view of it."""
    writers, views = [], []
    names = [n for n in dir(Tensor) if not n.startswith("_") or n.startswith("__i")]
    for name in sorted(set(names) - {*LEFT_OUT, "__init__", "__init_subclass__", "__iter__"}):
        for call in CALLS:
            x, y = torch.full((2, WIDTH, WIDTH), 0.3).unbind()
            x, y = x.clone(), y.clone()
            try:
                result = _apply(x, name, call, y)
                first = result[0] if isinstance(result, tuple | list) else result
                if name.endswith("_") and result is x:
                    writers.append((name, call))
                elif isinstance(first, Tensor) and first.untyped_storage() is x.untyped_storage():
                    views.append((name, call))
            except Exception:
                continue
    return writers, views


def _apply(x, name, call, other):
    member = getattr(x, name)
    return member(*call(x, other)) if callable(member) else member


with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
    warnings.simplefilter("ignore")
    WRITERS, VIEWS = _methods()
MODULE_METHODS = ["train", "eval", "float", "zero_grad", "requires_grad_", "state_dict", "cpu"]
MODULE_METHODS += ["parameters", "buffers", "modules", "extra_repr", "__repr__", "share_memory"]
MODULE_METHODS += ["double", "half", "bfloat16"]


class Run:
    """One model, and what the program has kept. Each statement draws from ``self.random``."""

    def __init__(self, seed, options, where=None):
        self.where = where or device()
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        self.model = nn.Sequential(*layers).to(self.where)
        self.optimizer = self.random.choice(OPTIMIZERS)(self.model.parameters())
        chunk_size = self.random.choice([64, 200, 4096])
        if options is not None:
            chunk_size = 64 if "device_memory" in options else chunk_size
            prepare(self.model, self.optimizer, chunk_size=chunk_size, **options)
        self.params = list(self.model.parameters())
        self.kept, self.seen, self.losses, self.text = [], [], [], []

    def like(self, tensor):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        return (torch.rand(tensor.shape, generator=generator) - 0.5).to(self.where)

    def pick(self, kinds=("weight", "data", "grad", "grad", "state", "kept")):
        kind, index = self.random.choice(kinds), self.random.randrange(4) * 2
        param = self.params[index + (self.random.random() < 0.2)]
        self.text.append(f"{kind}{index}")
        self.kind = kind
        if kind == "state":
            state = self.optimizer.state.get(param, {})
            return state.get("exp_avg", state.get("momentum_buffer"))
        if kind == "kept":
            self.kind, tensor = self.random.choice(self.kept or [(kind, None)])
            return tensor
        return param.grad if kind == "grad" else param.data if kind == "data" else param

    def method(self, methods, tensor):
        name, call = self.random.choice(methods)
        self.text.append(f"{name}#{CALLS.index(call)}")
        torch.manual_seed(self.random.getrandbits(32))
        with torch.no_grad():
            result = _apply(tensor, name, call, self.like(tensor))
        return result[0] if isinstance(result, tuple | list) else result

    # --- Statements ---

    def forward(self):
        self.losses.append(self.model(self.like(torch.empty(3, WIDTH))).square().mean())
        self.seen.append(self.losses[-1].detach())

    def backward(self):
        if not self.losses:
            self.forward()
        self.losses.pop().backward()

    def step(self):
        self.losses.clear()
        self.optimizer.step()

    def clear(self):
        self.optimizer.zero_grad(set_to_none=self.random.random() < 0.7)

    def train(self):
        self.backward(), self.step(), self.clear()

    def clip(self):
        if self.random.random() < 0.5:
            self.seen.append(clip_grad_norm_(self.params, 0.05))
        elif any(param.grad is not None for param in self.params):
            clip_grad_value_(self.params, 0.02)

    def read(self):
        if (tensor := self.pick()) is not None:
            self.seen.append(tensor.detach().clone())

    def write(self):
        if (tensor := self.pick()) is not None:
            self.method(WRITERS, tensor)

    def write_through_view(self):
        if (tensor := self.pick()) is not None:
            view = self.method(VIEWS, tensor).detach()
            view.mul_(0.5) if view.is_floating_point() else view.bitwise_and_(-(1 << 12))

    def keep_view(self):
        if (tensor := self.pick()) is not None:
            view = self.method(VIEWS, tensor)
            if view.is_floating_point():
                self.kept.append((self.kind, view))

    def drop(self):
        self.kept.clear()

    def fresh(self, tensor):
        values = self.like(tensor)
        if self.random.random() < 0.6:
            self.kept.append(("own", values))
        return values

    def set_data(self):
        if (tensor := self.pick(("weight", "grad", "state"))) is not None:
            old = tensor.data
            tensor.data = self.fresh(tensor)
            if self.random.random() < 0.3:
                tensor.data = old

    def assign_grad(self):
        param = self.pick(("weight",))
        choices = [self.fresh(param), None, self.fresh(torch.empty(2, *param.shape))[1]]
        if param.grad is not None:
            choices += [param.grad * 2, param.grad.data]
        param.grad = self.random.choice(choices)

    def scale_by_a_tensor(self):
        factor = torch.tensor(0.5, device=self.where)
        for param in self.params:
            if param.grad is not None:
                param.grad.mul_(factor)
                factor.data.add_(0.125)

    def change_state(self):
        param, state, how = self.pick(("weight",)), self.optimizer.state, self.random.randrange(5)
        self.seen.append(torch.tensor([len(state), param in state]))
        if how == 0:
            state.pop(param, None)
        elif how == 1:
            self.optimizer.state = (
                type(state)(dict, state) if hasattr(state, "default_factory") else dict(state)
            )
        elif how == 2 and param in state:
            state[param] = {key: value * 2 for key, value in state[param].items()}
        elif how == 3 and param in state:
            key = max(state[param], key=len)
            state[param][key] = self.like(param).abs()
        elif how == 4:
            self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def from_vector(self):
        vector = self.fresh(torch.empty(sum(param.numel() for param in self.params)))
        vector_to_parameters(vector, self.params)

    def load(self):
        self.losses.clear()
        self.model.load_state_dict({k: v * 0.75 for k, v in self.model.state_dict().items()})

    def module_method(self):
        self.text.append(name := self.random.choice(MODULE_METHODS))
        getattr(self.model[self.random.randrange(4) * 2], name)()

    def finish(self):
        self.seen += [tensor.detach().clone() for kind, tensor in self.kept if kind != "grad"]
        self.seen += [param.grad.clone() for param in self.params if param.grad is not None]
        self.seen += [value.clone() for value in self.model.state_dict().values()]
        for _, state in sorted(self.optimizer.state_dict()["state"].items()):
            self.seen += [value.clone() for _, value in sorted(state.items())]


STATEMENTS = [
    "forward",
    "backward",
    "backward",
    "step",
    "clear",
    "train",
    "train",
    "train",
    "clip",
    "read",
    "read",
    "write",
    "write",
    "write",
    "write_through_view",
    "keep_view",
    "keep_view",
    "drop",
    "set_data",
    "assign_grad",
    "scale_by_a_tensor",
    "change_state",
    "from_vector",
    "load",
    "module_method",
]


def _is_tame(run):
    """Past these, rounding is no longer small, and a step on a NaN gradient is skipped."""
    tensors = [*run.params, *(param.grad for param in run.params), *run.seen[-1:]]
    tensors += [value for state in run.optimizer.state.values() for value in state.values()]
    tensors += [tensor for kind, tensor in run.kept if kind != "grad"]
    return all(t is None or bool((t.detach().abs() < 30).all()) for t in tensors)


def check_program(seed):
    """Return "matched", or "refused" for a program that ended in an OverbrimError."""
    draw = random.Random(f"program {seed}")
    program = ["train"] * draw.randrange(2) + draw.choices(STATEMENTS, k=12) + ["train"]
    options = ALL_PLANS[seed % len(ALL_PLANS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # On the CPU first: a GPU refuses a bad index by an assertion that ends all its work.
        places = dict.fromkeys([torch.device("cpu"), torch.device(device())])
        while illegal := next(filter(None, (_illegal(seed, program, at) for at in places)), None):
            del program[illegal[0]]
        plain, ours = Run(seed, None), Run(seed, options)
        try:
            for run in (plain, ours):
                for statement in [*program, "finish"]:
                    run.text.append(f"; {statement}")
                    getattr(run, statement)()
            torch.testing.assert_close(
                ours.seen, plain.seen, rtol=1e-4, atol=1e-5, check_device=False
            )
        except overbrim.OverbrimError:
            return "refused"
        except Exception as error:
            error.add_note(f"seed {seed}, {options}: {' '.join(ours.text)}")
            raise
    return "matched"


def _illegal(seed, program, where):
    """Return the position of the first statement that plain PyTorch refuses, in a list."""
    run = Run(seed, None, where)
    for count, statement in enumerate(program):
        try:
            getattr(run, statement)()
            if not _is_tame(run):
                return [count]
        except Exception:
            return [count]
    return []


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[check_program(seed)] += 1
        except Exception as error:
            outcomes["wrong"] += 1
            print(repr(error)[:160], *getattr(error, "__notes__", ()), sep="\n  ", flush=True)
    print(dict(outcomes))
