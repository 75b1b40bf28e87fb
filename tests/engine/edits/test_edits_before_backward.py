"""A weight is edited after a forward used it. Backward uses the old values, or raises."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import overbrim
from tests.blocks.test_long_batches import small_tiles
from tests.engine.edits.test_write_backs import GIVEN, TWO_PLANS, Editing, blocks
from tests.support.training import STREAMED, on_ranks, prepare
from tests.support.training_cases import device
from tests.support.twins import WIDTH, assert_alike, autocast, batch, sgd, train

pytestmark = pytest.mark.any_device


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 1)

    def forward(self, x):
        return super().forward(x[..., None])[..., 0]


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.bfloat16(), weight.bfloat16())
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "convolution": Convolution,
    "matmul": lambda: Editing(lambda layer, x: x @ layer.weight),
    "custom": lambda: Editing(lambda layer, x: Matmul.apply(x, layer.weight)),
}
BEFORE_BACKWARD = {
    "data": lambda model: [param.data.mul_(2) for param in model.parameters()],
    "no_grad": torch.no_grad()(lambda model: [param.mul_(2) for param in model.parameters()]),
    "state_dict": lambda model: model.state_dict()["1.0.weight"].data.mul_(2),
}


def editing_before_backward(how):
    def program(model, optimizer):
        train(model, optimizer, steps=2)
        with autocast():
            loss = model(batch()).float().square().mean()
        BEFORE_BACKWARD[how](model)
        loss.backward()
        optimizer.step()

    return program


def blocks_of(layer):
    return lambda: nn.Sequential(*(nn.Sequential(LAYERS[layer](), nn.Tanh()) for _ in range(3)))


def check_edit_before_backward(layer, how):
    for options in TWO_PLANS:
        for chunk_size in (200, 4096):
            options = options | {"activations": "keep", "chunk_size": chunk_size}
            assert_alike(editing_before_backward(how), options, blocks_of(layer))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("how", BEFORE_BACKWARD)
@pytest.mark.parametrize("layer", LAYERS)
def test_backward_uses_the_matrices_that_forward_used(ranks, count, layer, how):
    on_ranks(ranks, count, check_edit_before_backward, layer, how)


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_compiled_backward_uses_the_matrices_that_forward_used(options):
    torch.compiler.reset()
    options = options | {"activations": "keep", "compile": True}
    # Fusion rounds less often. With the doubled matrices, the weights are off by 7e-4.
    assert_alike(editing_before_backward("data"), options, blocks_of("linear"), tolerance=1e-4)


@pytest.mark.parametrize("options", TWO_PLANS)
@pytest.mark.parametrize("how", BEFORE_BACKWARD)
def test_a_block_is_not_recomputed_from_edited_weights(how, options):
    model = blocks_of("linear")()
    _, optimizer = prepare(model, sgd(model), precision="bf16", activations="recompute", **options)
    with pytest.raises(overbrim.Unsupported, match="between forward and backward"):
        editing_before_backward(how)(model, optimizer)


class Borrowing(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(WIDTH, WIDTH), use

    def forward(self, x, *given):
        return self.use(self.layer(x).tanh(), *given).tanh()


class Lending(nn.Module):
    """Its blocks use a matrix that is none of theirs, after calling ``edit`` on it."""

    def __init__(self, way, edit=lambda weight: None):
        super().__init__()
        self.shared, self.way = nn.Linear(WIDTH, WIDTH, bias=False), way

        def use(x, weight=None):
            weight = self.shared.weight if weight is None else weight
            with torch.no_grad():
                edit(weight)
            return x @ weight

        self.blocks = nn.ModuleList(Borrowing(use) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.way == "closure" else block(x, GIVEN[self.way](self.shared.weight))
        return x


@pytest.mark.parametrize("how", ["data", "no_grad"])
@pytest.mark.parametrize("way", ["weight", "closure"])
def test_a_block_is_not_recomputed_from_an_edited_weight_of_another_module(way, how):
    for options in TWO_PLANS:
        model = Lending(way)
        prepare(model, sgd(model), precision="bf16", activations="recompute", **options)
        loss = model(batch()).float().sum()
        BEFORE_BACKWARD[how](model.shared)
        with pytest.raises(overbrim.Unsupported, match="between forward and backward"):
            loss.backward()


@pytest.mark.parametrize("way", ["weight", "view", "closure"])
def test_recomputation_does_not_repeat_an_edit_of_another_modules_weight(way):
    def program(model, optimizer):
        # Autocast's cache would go on giving the matrix as the first block saw it.
        with torch.autocast(torch.device(device()).type, torch.bfloat16, cache_enabled=False):
            loss = model(batch()).float().sum()
        loss.backward()
        return [block.layer.weight.grad.clone() for block in model.blocks]

    for options in TWO_PLANS if way == "view" else [STREAMED]:
        options = options | {"activations": "recompute"}
        assert_alike(program, options, lambda: Lending(way, lambda weight: weight.mul_(0.9)))


@pytest.mark.parametrize("edit", [lambda w: w.mul_(0.9), lambda w: w.data.mul_(0.9)])
@pytest.mark.parametrize("way", ["weight", "closure"])
def test_an_offloaded_block_refuses_a_resident_weight_that_was_edited_since(way, edit):
    model = Lending(way, edit)
    prepare(model, sgd(model), precision="bf16", activations="recompute", weights="resident")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch()).float().sum().backward()


def check_edit_after_a_barrier(how):
    def program(model, optimizer):
        BEFORE_BACKWARD["data"](model)
        with autocast():
            loss = model(batch()).float().square().mean()
        optimizer.state_dict()  # It merges the ranks' edits, and so outdates the working weights.
        BEFORE_BACKWARD[how](model)
        loss.backward()
        optimizer.step()

    for options in TWO_PLANS:
        assert_alike(program, options | {"activations": "keep"}, blocks_of("convolution"))


@pytest.mark.parametrize("how", ["data", "no_grad"])
def test_backward_keeps_its_matrices_across_a_barrier(ranks, how):
    on_ranks(ranks, 2, check_edit_after_a_barrier, how)


def test_a_part_that_uses_a_frozen_weight_of_another_module_is_not_tiled():
    for options in TWO_PLANS:
        model = Lending("closure")
        model.shared.requires_grad_(False)
        model.blocks = nn.ModuleList(nn.Sequential(part, nn.Tanh()) for part in model.blocks)
        prepare(model, sgd(model), precision="bf16", activations="recompute", **options)
        with small_tiles(rows=2):
            loss = model(batch()).float().sum()
            BEFORE_BACKWARD["data"](model.shared)
            with pytest.raises(overbrim.Unsupported, match="between forward and backward"):
                loss.backward()


def keeping_hooks():
    return saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def multiply_under_hooks(layer, x):
    with keeping_hooks():
        return x @ layer.weight


@pytest.mark.parametrize("how", ["data", "no_grad"])
@pytest.mark.parametrize("hooks", [keeping_hooks, save_on_cpu])
def test_saved_tensor_hooks_keep_the_matrices_that_forward_used(hooks, how):
    def program(model, optimizer):
        with hooks():
            editing_before_backward(how)(model, optimizer)

    for options in TWO_PLANS:
        options = options | {"activations": "keep"}
        for layer in ("linear", "convolution", "matmul"):
            assert_alike(program, options, blocks_of(layer))
        assert_alike(editing_before_backward(how), options, blocks(multiply_under_hooks))
