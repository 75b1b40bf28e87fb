"""No tensor of ours crashes the process or reads as NaN: it gives its values, or raises."""

import contextlib
import copy
import inspect
import io
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import get_ignored_functions
from torch.utils import dlpack

from overbrim.ops.lazy_logits import lazy_linear
from tests.support.training import PLANS, STREAMED, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
SIDE = 8


def _stepped(options, precision):
    """Return a layer after one step, its state dict from before it, and the step's results."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(SIDE, SIDE, bias=False))
    expected = model[0].weight.detach().to(device()) - 0.25
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    prepare(model, optimizer, precision=precision, **options)
    state = model.state_dict()
    model(torch.ones(SIDE, device=device())).sum().backward()
    optimizer.step()
    return model, state, expected


def _weight(options, precision):
    model, _, expected = _stepped(options, precision)
    return model[0].weight, expected, model


def _grad(precision):
    model, _, expected = _stepped(STREAMED, precision)
    return model[0].weight.grad, torch.ones_like(expected), model


def _state_value():
    model, state, expected = _stepped(STREAMED, "bf16")
    return state["0.weight"], expected.cpu(), model


class OwnSGD(torch.optim.SGD):
    """Overbrim does not know its step, so its state is paged."""

    def step(self):
        super().step()


def _paged_state():
    model = nn.Linear(SIDE, SIDE, bias=False)
    _, optimizer = prepare(model, OwnSGD(model.parameters(), 0.25, momentum=0.5))
    model(torch.ones(SIDE, device=device())).sum().backward()
    optimizer.step()
    state = optimizer.state[model.weight]["momentum_buffer"]
    assert type(state) is not Tensor
    return state, torch.ones(SIDE, SIDE, device=device()), (model, optimizer)


def _logits():
    hidden, weight = torch.rand(2, SIDE, SIDE, device=device())
    return lazy_linear(hidden, weight, None), hidden @ weight.T, None


# Each gives one of our tensors, its values, and what has to stay alive.
OURS = {
    "streamed weight": lambda: _weight(STREAMED, "fp32"),
    "weight that awaits its update": lambda: _weight(PLANS["host-resident"], "fp32"),
    "master": lambda: _weight(PLANS["device-resident"], "bf16"),
    "fp32 gradient": lambda: _grad("fp32"),
    "bf16 gradient": lambda: _grad("bf16"),
    "state dict value": _state_value,
    "logits": _logits,
    "paged optimizer state": _paged_state,
}


def _blank(x):
    return torch.zeros(SIDE, SIDE, device=x.device)


def _as_data(x):
    (tensor := _blank(x)).data = x
    return tensor


def _saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _on_storage(x, storage):
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def _double(x):
    return x * 2


SCRIPT = torch.jit.CompilationUnit("def thrice(x):\n    return x * 2 + x\n")
WAYS = {
    "data": _as_data,
    "set_": lambda x: _blank(x).set_(x),
    "storage": lambda x: _on_storage(x, x.untyped_storage()),
    "typed storage": lambda x: _on_storage(x, x.storage()),
    "from_dlpack": lambda x: torch.from_dlpack(x.detach()),
    "to_dlpack": lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)),
    "numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "asarray": lambda x: torch.from_numpy(np.asarray(x)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "rows": lambda x: torch.tensor([[*row] for row in x]),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "Variable": torch.autograd.Variable,
    "Parameter": nn.Parameter,
    "share_memory_": lambda x: x.share_memory_(),
    "save": _saved,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "queue": lambda x: pickle.loads(ForkingPickler.dumps(x.cpu())),
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "TorchScript": lambda x: [SCRIPT.thrice(x) / 3 for _ in range(4)][-1],
    "trace": lambda x: torch.jit.trace(_double, _blank(x))(x) / 2,
    "compile": lambda x: torch.compile(_double, backend="aot_eager")(x) / 2,
}
# These must give the values, for every kind of tensor.
ALWAYS_WORK = {"as_tensor", "numpy", "tolist", "save", "deepcopy", "compile"}
if not torch.cuda.is_available():  # On a GPU its fused kernels ask for an address.
    ALWAYS_WORK.add("TorchScript")


def _unhooked_calls():
    """Yield each function that torch lists as calling no ``__torch_function__``, if it takes the
    values of an ordinary tensor and gives them back."""
    forms = {"(x)": lambda f: f, "(t, x)": lambda f: lambda x: f(_blank(x), x)}
    forms["(Tensor, x)"] = lambda f: lambda x: f(Tensor, x)
    for function in get_ignored_functions():
        name = getattr(function, "__name__", "")
        if inspect.isclass(function) or name.startswith(("set_", "use_", "manual_", "__", "init")):
            continue  # These take any argument as a setting of the process.
        if name in ("seed", "fork", "wait", "load", "save") or name.startswith("autocast_"):
            continue
        for form, bind in forms.items():
            x = torch.rand(SIDE, SIDE, device=device())
            with contextlib.suppress(Exception):
                if torch.equal(bind(function)(x.clone()).to_dense(), x):
                    yield f"{name}{form}", bind(function)


@pytest.mark.parametrize("kind", OURS)
def test_each_makes_new_tensors_like_itself(kind):
    tensor, expected, _alive = OURS[kind]()
    torch.testing.assert_close(tensor.new_tensor([2]), expected.new_tensor([2]))
    torch.testing.assert_close(tensor.new(3).zero_(), expected.new_zeros(3))


def check_ways(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        listed = dict(_unhooked_calls())
        assert {"tensor(x)", "as_tensor(x)", "new_tensor(t, x)"} <= listed.keys()
        for name, way in (WAYS | listed).items():
            tensor, expected, _alive = OURS[kind]()
            print(name, flush=True)  # For the log of a crash.
            torch.compiler.reset() if name == "compile" else None
            try:
                found = way(tensor).to_dense().detach().clone()
            except (RuntimeError, TypeError, BufferError):
                assert name not in ALWAYS_WORK and name != "tensor(x)", name
            else:
                torch.testing.assert_close(found.float().cpu(), expected.cpu(), msg=name)
            torch.testing.assert_close(tensor.clone(), expected, msg=f"after {name}")


@pytest.mark.parametrize("kind", OURS)
def test_each_way_to_take_memory_gives_the_values_or_raises(ranks, kind):
    ranks(1).run(check_ways, kind)  # In another process, which may crash.


@pytest.mark.parametrize("method", ["untyped_storage", "storage"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("options", PLANS.values(), ids=PLANS)
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_write_to_a_weights_storage_is_kept(options, precision, method):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    expected = [2 * layer.weight.detach() for layer in model]
    optimizer = torch.optim.SGD(model.parameters(), 0)
    prepare(model, optimizer, precision=precision, chunk_size=4096, **options)
    for weight in model.parameters():
        weight.new_empty(0).set_(getattr(weight, method)()).mul_(2)
    model(torch.ones(64, device=device())).sum().backward()
    optimizer.step()
    torch.testing.assert_close([layer.weight.detach().cpu() for layer in model], expected)
