"""Forward may compute from a weight, or take a view of it, and write the result to that weight."""

import copy
import gc
import pickle
import random

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import overbrim
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, on_ranks, prepare
from tests.support.training_cases import device
from tests.support.twins import WIDTH, assert_alike, autocast, batch, sgd, train

pytestmark = pytest.mark.any_device
TWO_PLANS = [PLANS["device-resident"], STREAMED]


class Editing(nn.Linear):
    def __init__(self, edit):
        super().__init__(WIDTH, WIDTH)
        self.edit = edit
        self.register_buffer("mask", torch.rand(WIDTH, WIDTH) > 0.2)

    def forward(self, x):
        output = self.edit(self, x)
        return super().forward(x) if output is None else output


def editing(edit):
    return lambda: nn.Sequential(Editing(edit), nn.Tanh(), Editing(edit))


def blocks(edit):
    return lambda: nn.Sequential(*(nn.Sequential(Editing(edit), nn.Tanh()) for _ in range(2)))


def mask(layer, x):
    layer.weight.data = layer.weight * layer.mask


def mask_detached(layer, x):
    layer.weight.data.copy_(layer.weight.detach() * layer.mask.float())


def mask_then_copy(layer, x):
    masked = layer.weight.masked_fill(~layer.mask, 0)
    with torch.no_grad():
        layer.weight.copy_(masked)


def clamp(layer, x):
    layer.weight.data = layer.weight.clamp(-0.25, 0.25)


def perturb_and_restore(layer, x):
    kept = layer.weight.detach().clone()
    layer.weight.data.add_(0.01)
    output = F.linear(x, layer.weight, layer.bias)
    layer.weight.data.copy_(kept)
    return output


def cast_to_its_own_dtype(layer, x):
    layer.weight.data = layer.weight.data.to(layer.weight.dtype)


def decay_a_row(layer, x):
    layer.weight[0].data.mul_(0.999)


def decay_a_view_of_a_view(layer, x):
    layer.weight.T.chunk(2)[1].detach().mul_(0.999)


def decay_the_data(layer, x):
    layer.weight.data.mul_(0.999)


def decay_the_data_of_a_detached_row(layer, x):
    layer.weight.detach()[0].data.mul_(0.999)


def edit_a_view_and_use_it(layer, x):
    transposed = layer.weight.T
    transposed.data.mul_(0.999)
    return x @ transposed


def edit_the_weight_behind_a_view(layer, x):
    transposed = layer.weight.t()
    layer.weight.data.mul_(0.5)
    return x @ transposed


def add_a_view(layer, x):
    layer.bias.data.add_(layer.weight[0].detach(), alpha=0.01)


EXACT = [mask, mask_detached, mask_then_copy, clamp, perturb_and_restore, cast_to_its_own_dtype]
EXACT += [decay_a_row, decay_a_view_of_a_view, decay_the_data, decay_the_data_of_a_detached_row]
EXACT += [edit_a_view_and_use_it, edit_the_weight_behind_a_view, add_a_view]


def check_edit(edit, plans):
    for options in plans:
        assert_alike(lambda *pair: train(*pair, steps=3), options, editing(edit))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("edit", EXACT)
def test_an_edit_in_forward_works_as_under_autocast(ranks, count, edit):
    plans = [*PLANS.values(), ALL_ON_DISK] if count == 1 else TWO_PLANS
    on_ranks(ranks, count, check_edit, edit, plans)


def decay(layer, x):
    layer.weight.data = layer.weight * 0.999


def normalize(layer, x):
    layer.weight.data.div_(layer.weight.norm(dim=1, keepdim=True))


def renew_a_row(layer, x):
    layer.weight.data[0] = layer.weight[0] * 0.999 + 0.001


def first_pass(model):
    """Return the weights after one forward, and undo its edits."""
    start = copy.deepcopy(model.state_dict())
    with autocast():
        model(batch())
    edited = copy.deepcopy(model.state_dict())
    model.load_state_dict(start)
    return edited


@pytest.mark.parametrize("options", TWO_PLANS)
@pytest.mark.parametrize("edit", [decay, normalize, renew_a_row])
def test_only_the_first_computed_values_have_working_precision(edit, options):
    def program(model, optimizer):
        first_pass(model)
        train(model, optimizer, steps=3)

    assert_alike(program, options, editing(edit))
    # The weight is rounded, and then the result. Each loses 2**-8 at most.
    assert_alike(lambda model, _: first_pass(model), options, editing(edit), tolerance=2**-7)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_may_write_back(reentrant):
    def program(model, optimizer):
        first_pass(model)
        for _ in range(3):
            with autocast():
                output = checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant)
            output.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    for options in TWO_PLANS:
        for edit in (normalize, decay, decay_the_data):
            assert_alike(program, options, editing(edit))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("edit", EXACT)
def test_recomputation_does_not_repeat_an_edit(edit, precision):
    def program(model, optimizer):
        for step in range(2):
            with autocast(precision == "bf16"):
                output = model(batch(step))
            output.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    for options in TWO_PLANS:
        options = options | {"activations": "recompute", "precision": precision}
        assert_alike(program, options, blocks(edit))


def test_recomputed_blocks_may_write_back_under_two_live_graphs():
    def program(model, optimizer):
        with autocast():
            losses = [model(batch(seed)).float().square().mean() for seed in range(2)]
        losses[0].backward()
        optimizer.step()

    assert_alike(program, STREAMED | {"activations": "recompute"}, blocks(mask))


@pytest.mark.parametrize("edit", [clamp, mask_detached, decay_a_row])
def test_a_block_that_writes_back_is_not_compiled(edit):
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=r"uses \.data"):
        assert_alike(lambda *pair: train(*pair, steps=3), {"compile": True}, blocks(edit))


@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_with_a_greatest_norm_shrinks_the_rows_of_its_master(kind, activations):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = kind(8, WIDTH, max_norm=1.0), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.layer(self.table(torch.arange(4, device=x.device)[:, None])) + x

    for options in TWO_PLANS:
        assert_alike(
            lambda *pair: train(*pair, steps=3),
            options | {"activations": activations},
            lambda: nn.Sequential(Lookup(), Lookup()),
        )


def test_a_frozen_base_that_writes_back_keeps_its_values_under_lora():
    def build():
        return peft.get_peft_model(editing(mask)(), peft.LoraConfig(r=2, target_modules=["0", "2"]))

    assert_alike(lambda *pair: train(*pair, steps=3), STREAMED, build)


def test_a_resumed_run_keeps_its_masters(tmp_path):
    runs = []
    for resumes in (False, True):
        torch.manual_seed(0)
        model = editing(mask)()
        _, optimizer = prepare(model, sgd(model), precision="bf16", **STREAMED)
        if resumes:
            overbrim.load(tmp_path / "saved", model, optimizer)
        else:
            train(model, optimizer, steps=2)
            overbrim.save(tmp_path / "saved", model, optimizer)
        train(model, optimizer, steps=2)
        runs.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("edit", [mask, decay, edit_a_view_and_use_it])
def test_a_loop_without_autocast_may_write_back(edit):
    found = []
    for casts in (False, True):
        torch.manual_seed(0)
        model = editing(edit)()
        prepare(model, sgd(model), precision="bf16")
        with autocast(casts):
            found.append([model(batch()) for _ in range(3)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_an_edit_in_the_loop_is_no_write_back():
    def program(model, optimizer):
        with autocast():
            model(batch())
        model[0].weight.data.copy_(model[0].weight.bfloat16())

    assert_alike(program, STREAMED, editing(lambda layer, x: x @ layer.weight.T))


GIVEN = {"weight": lambda weight: weight, "view": lambda weight: weight[:]}


@pytest.mark.parametrize("given", GIVEN)
def test_forward_may_pass_a_weight_to_a_compiled_function(given):
    def build(fullgraph, take):
        torch.compiler.reset()
        product = torch.compile(lambda x, w: x @ w.T, backend="aot_eager", fullgraph=fullgraph)
        return editing(lambda layer, x: product(x, take(layer.weight)))

    assert_alike(train, STREAMED, build(False, GIVEN[given]))
    assert_alike(train, STREAMED, build(True, lambda weight: GIVEN[given](weight).clone()))
    model = build(True, GIVEN[given])()
    prepare(model, sgd(model), precision="bf16")
    with pytest.raises(torch._dynamo.exc.Unsupported):
        model(batch())


VIEW_EDITS = {
    "in place": lambda view: view.mul_(0.999),
    "data": lambda view: view.data.mul_(0.999),
    "row": lambda view: view[0].mul_(0.999),
}


@pytest.mark.parametrize("how", VIEW_EDITS)
def test_a_compiled_function_that_edits_a_view_edits_the_master(how):
    def edit(layer, x):
        compiled(layer.weight.detach())

    torch.compiler.reset()
    compiled = torch.compile(VIEW_EDITS[how], backend="aot_eager")
    check_edit(edit, TWO_PLANS)


def test_a_view_can_be_copied_and_outlives_its_model():
    model = Editing(lambda layer, x: layer.weight[0].detach())
    expected = model.weight[0].detach().to(device(), torch.bfloat16)
    prepare(model, sgd(model), precision="bf16")
    row = model(batch())
    copies = [copy.deepcopy(row), pickle.loads(pickle.dumps(row))]
    del model
    gc.collect()
    assert all(type(each) is torch.Tensor for each in copies)
    assert all(torch.equal(each, expected) for each in (row, *copies))


class Block(nn.Module):
    """Two layers that may edit themselves, perhaps under torch's checkpoint."""

    def __init__(self, edits, reentrant):
        super().__init__()
        self.layers = nn.Sequential(Editing(edits[0]), nn.Tanh(), Editing(edits[1]))
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.layers(x)
        return checkpoint(self.layers, x, use_reentrant=self.reentrant)


def check_random_edits(seed):
    draw = random.Random(seed)
    edits = [*EXACT, decay, normalize, renew_a_row, *[lambda layer, x: None] * 6]
    shapes = [(draw.choices(edits, k=2), draw.choice([None, None, False, True])) for _ in range(3)]
    frozen, precision = draw.randrange(6), draw.choice(["bf16", "fp32"])
    options = draw.choice([*PLANS.values(), ALL_ON_DISK]) | {
        "precision": precision,
        "activations": draw.choice(["keep", "recompute", "offload"]),
        "chunk_size": draw.choice([200, 4096]),
    }
    # Without autocast, PyTorch refuses an edit that bumps the version under a live graph.
    bumps = {mask_then_copy, decay_a_view_of_a_view} & {x for pair, _ in shapes for x in pair}
    last = "nothing" if bumps and precision == "fp32" else "forward after"
    extras = draw.choices(["nothing", "evaluate", "forward before", last], k=3)

    def build():
        model = nn.Sequential(*(Block(*shape) for shape in shapes))
        model[frozen : frozen + 1].requires_grad_(False)
        return model

    def loss_of(model, step):
        with autocast(precision == "bf16"):
            return model(batch(step).requires_grad_()).float().square().mean()

    def program(model, optimizer):
        start = copy.deepcopy(model.state_dict())
        loss_of(model, 0)  # Values that the first pass computes have working precision.
        model.load_state_dict(start)
        for step, extra in enumerate(extras):
            if extra in ("evaluate", "forward before"):
                with torch.set_grad_enabled(extra != "evaluate"):
                    loss_of(model, 7)
            losses = [loss_of(model, step + n) for n in range(1 + (extra == "forward after"))]
            losses[0].backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_alike(program, options, build)


@pytest.mark.parametrize(("count", "seeds"), [(1, range(30)), (2, range(30, 34))])
def test_random_edits_in_forward_match_plain_pytorch(ranks, count, seeds):
    for seed in seeds:
        on_ranks(ranks, count, check_random_edits, seed)
