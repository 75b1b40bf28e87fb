"""Random programs that use and edit weights, gradients and optimizer state.

The operations come from torch's own lists. In bf16 the reference has fp32 weights under autocast.
``python -m tests.engine.edits.programs 0 5000 bf16 2`` runs 5,000 programs in bf16 on two ranks.
"""

import argparse
import copy
import random
import warnings
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils import (
    clip_grad_norm_,
    clip_grad_value_,
    parameters_to_vector,
    vector_to_parameters,
)

import overbrim
from tests.support.ranks import Ranks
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
# In bf16, how far a weight may be from the reference's, as a share of how far the steps moved it.
# Losses, gradients and optimizer state may be off by that share of their largest element.
SHARE = 0.05


def _seed_torch(seed):
    """Like ``torch.manual_seed``, which also formats a traceback for each kind of absent device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)


class Run:
    """One model, and what the program has kept. Each statement draws from ``self.random``."""

    def __init__(self, seed, precision, options=None, where=None):
        self.where, self.precision = torch.device(where or device()), precision
        self.random = random.Random(seed)
        _seed_torch(seed)
        layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        self.model = nn.Sequential(*layers).to(self.where)
        self.model[2].requires_grad_(self.random.random() < 0.7)
        self.optimizer = self.random.choice(OPTIMIZERS)(self.model.parameters())
        chunk_size = self.random.choice([64, 200, 4096])
        if options is not None:
            chunk_size = 64 if "device_memory" in options else chunk_size
            prepare(
                self.model, self.optimizer, chunk_size=chunk_size, precision=precision, **options
            )
        self.params = list(self.model.parameters())
        self.kept, self.seen, self.losses, self.text = [], [], [], []
        self.average = [param.detach().clone() for param in self.params]
        self.is_reference, self.moved = options is None, 0.0

    def see(self, kind, *tensors):
        self.seen += [(kind, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def like(self, tensor):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        return (torch.rand(tensor.shape, generator=generator) - 0.5).to(self.where)

    def pick(self, kinds=("weight", "data", "listed", "grad", "grad", "state", "kept")):
        kind, index = self.random.choice(kinds), self.random.randrange(4) * 2
        is_bias = self.random.random() < 0.2
        param = self.params[index + is_bias]
        self.text.append(f"{kind}{index}")
        self.kind = kind
        if kind == "state":
            state = self.optimizer.state.get(param, {})
            return state.get("exp_avg", state.get("momentum_buffer"))
        if kind == "listed":
            return self.model.state_dict()[f"{index}.{'bias' if is_bias else 'weight'}"]
        if kind == "kept":
            self.kind, tensor = self.random.choice(self.kept or [(kind, None)])
            return tensor
        return param.grad if kind == "grad" else param.data if kind == "data" else param

    def method(self, methods, tensor):
        name, call = self.random.choice(methods)
        self.text.append(f"{name}#{CALLS.index(call)}")
        if self.is_reference and name.startswith(("as_strided", "slice_inverse")):
            self.check_own_storage(tensor)
        _seed_torch(self.random.getrandbits(32))
        # Our state dict values are on the CPU, whose generator draws other numbers than a GPU's.
        must_not_draw = self.kind == "listed" and tensor.is_cuda
        drawn = torch.cuda.get_rng_state() if must_not_draw else None
        with torch.no_grad():
            result = _apply(tensor, name, call, self.like(tensor).to(tensor.device))
        assert drawn is None or torch.equal(drawn, torch.cuda.get_rng_state())
        return result[0] if isinstance(result, tuple | list) else result

    def check_own_storage(self, tensor):
        """These methods take an offset in the storage, and a slice of a vector may get its own."""
        storage = tensor.untyped_storage()
        if storage.nbytes() == sum(param.nbytes for param in self.params):
            vectors = (x.untyped_storage() for kind, x in self.kept if kind == "own")
            assert self.kind != "listed" and any(each is storage for each in vectors)

    # --- Statements ---

    def forward(self):
        with torch.autocast(self.where.type, torch.bfloat16, self.precision == "bf16"):
            output = self.model(self.like(torch.empty(3, WIDTH)))
        self.losses.append(output.float().square().mean())
        self.see("loss", self.losses[-1])

    def backward(self):
        if not self.losses:
            self.forward()
        self.losses.pop().backward()

    def step(self):
        self.losses.clear()
        before = parameters_to_vector(self.params) if self.is_reference else None
        self.optimizer.step()
        if self.is_reference:
            self.moved += (parameters_to_vector(self.params) - before).abs().max().item()

    def clear(self):
        self.optimizer.zero_grad(set_to_none=self.random.random() < 0.7)

    def train(self):
        self.backward(), self.step(), self.clear()

    def clip(self):
        if self.random.random() < 0.5:
            self.see("norm", clip_grad_norm_(self.params, 0.05))
        elif any(param.grad is not None for param in self.params):
            clip_grad_value_(self.params, 0.02)

    def read(self):
        if (tensor := self.pick()) is not None:
            self.see(self.kind, tensor)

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
        self.see("count", torch.tensor([len(state), param in state]))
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

    def decay(self):
        for param in self.params:
            param.data.mul_(1 - 1e-3)

    def update_average(self):
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.params, 0.01)

    def perturb_and_restore(self):
        noise = [self.like(param) * 1e-3 for param in self.params]
        for sign in (1, -1):
            for param, values in zip(self.params, noise, strict=True):
                param.data.add_(values, alpha=sign)
            self.forward()

    def copy_layer(self):
        self.see("weight", *copy.deepcopy(self.model[self.random.randrange(4) * 2]).parameters())

    def cast(self):
        self.losses.clear()
        self.optimizer.zero_grad()
        layer = self.model[self.random.randrange(4) * 2]
        self.text.append(name := self.random.choice(["double", "half", "bfloat16"]))
        self.see("weight", getattr(layer, name)().weight)
        layer.float()

    def finish(self):
        for kind, tensor in self.kept:
            self.see(kind, *[tensor] * (kind != "grad"))
        self.see("grad", *(param.grad for param in self.params if param.grad is not None))
        self.see("weight", *self.model.state_dict().values(), *self.average)
        for _, state in sorted(self.optimizer.state_dict()["state"].items()):
            self.see("state", *(value for _, value in sorted(state.items())))

    def run(self, program, after=lambda: None):
        for statement in [*program, "finish"]:
            self.text.append(f"; {statement}")
            getattr(self, statement)()
            after()
        return self

    def round_gradients(self):
        for grad in (param.grad for param in self.params if param.grad is not None):
            grad.data.copy_(grad.bfloat16())

    def assert_matches(self, reference, share):
        for (kind, found), (_, expected) in zip(self.seen, reference.seen, strict=True):
            slack = 1e-5
            if self.precision == "bf16" and expected.is_floating_point() and expected.numel():
                is_weight = kind in ("weight", "data", "listed")
                slack += share * (reference.moved if is_weight else expected.abs().max().item())
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=slack)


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
    "decay",
    "update_average",
    "perturb_and_restore",
    "copy_layer",
    "cast",
]


def _is_tame(run):
    """Past these, rounding is no longer small, and a step on a NaN gradient is skipped."""
    tensors = [*run.params, *(param.grad for param in run.params), *(x for _, x in run.seen[-1:])]
    tensors += [value for state in run.optimizer.state.values() for value in state.values()]
    tensors += [tensor for kind, tensor in run.kept if kind != "grad"]
    return all(t is None or bool((t.detach().abs() < 30).all()) for t in tensors)


def check_program(seed, precision="fp32"):
    """Return "matched", or "refused" for a program that ended in an OverbrimError."""
    options = ALL_PLANS[seed % len(ALL_PLANS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = _draw_program(seed, precision)
        plain, ours = Run(seed, precision).run(program), Run(seed, precision, options)
        try:
            ours.run(program).assert_matches(plain, SHARE)
        except overbrim.OverbrimError:
            return "refused"
        except Exception as error:
            error.add_note(f"seed {seed}, {options}: {' '.join(ours.text)}")
            raise
    return "matched"


def _draw_program(seed, precision):
    draw = random.Random(f"program {seed}")
    # On the CPU first: a GPU refuses a bad index by an assertion that ends all its work.
    places = dict.fromkeys([torch.device("cpu"), torch.device(device())])
    trials = [(each, at) for at in places for each in dict.fromkeys(["fp32", precision])]
    while True:
        program = ["train"] * draw.randrange(2) + draw.choices(STATEMENTS, k=12) + ["train"]
        while illegal := next(filter(None, (_illegal(seed, program, *x) for x in trials)), None):
            del program[illegal[0]]
        if precision == "fp32" or _is_stable(seed, program):
            return program


def _illegal(seed, program, precision, where):
    """Return the position of the first statement that plain PyTorch refuses, in a list."""
    run = Run(seed, precision, where=where)
    for count, statement in enumerate(program):
        try:
            getattr(run, statement)()
            if not _is_tame(run):
                return [count]
        except Exception:
            return [count]
    return []


def _is_stable(seed, program):
    """Gradients are stored in bf16. Does the reference itself hardly mind that rounding?

    It does if the program takes a gradient's reciprocal, say, or compares it with a threshold.
    """
    rounded = Run(seed, "bf16")
    try:
        rounded.run(program, rounded.round_gradients)
        rounded.assert_matches(Run(seed, "bf16").run(program), SHARE / 2)
    except (AssertionError, RuntimeError):
        return False
    return True


def count_outcomes(seeds, precision):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[check_program(seed, precision)] += 1
        except Exception as error:
            outcomes["wrong"] += 1
            print(repr(error)[:260], *getattr(error, "__notes__", ()), sep="\n  ", flush=True)
    return dict(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs=2)
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("ranks", type=int)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    if asked.ranks == 1:
        print(count_outcomes(range(*asked.seeds), asked.precision))
    else:
        pool, total = Ranks(asked.ranks), Counter()
        for start in range(*asked.seeds, 20):
            seeds = range(start, min(start + 20, asked.seeds[1]))
            total.update(pool.run(count_outcomes, seeds, asked.precision)[0])
        print(dict(total))
        pool.close()
