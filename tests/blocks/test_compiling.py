import copy
import random
import warnings
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import overbrim
from overbrim.engine.grads.sharded_grad import GradSource
from overbrim.forecast.predict import plan_for_gpu
from tests.support import models
from tests.support.small_sizes import counting_fused_losses, counting_graphs, fusing_small_losses
from tests.support.training import (
    STREAMED,
    Loop,
    adamw,
    assert_same,
    check,
    on_ranks,
    prepare,
    train,
)
from tests.support.training_cases import Case, device

pytestmark = pytest.mark.any_device


def deep_llama():
    return models.llama(num_hidden_layers=3)


def lora_llama():
    # With random adapters scaled by 4, one ulp in the weights moves plain PyTorch's second
    # gradient norm by up to 1e-3, so no comparison at 1e-5 would mean anything.
    config = peft.LoraConfig(
        r=2, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(deep_llama(), config)


def checkpointing_llama():
    return models.MODELS["llama_recomputed"].build()


def _train(build, options, generate_code=False):
    with (
        fusing_small_losses(),
        counting_graphs(generate_code=generate_code) as graphs,
        counting_fused_losses() as fused,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*cannot be compiled")
        check(Case("", "", build, models.language_loss), options | {"compile": True}, Loop(steps=2))
    return len(graphs), fused.call_count


@pytest.mark.parametrize(
    ("build", "options", "count", "graphs"),
    [
        (deep_llama, {}, 1, 1),
        (deep_llama, STREAMED | {"activations": "offload"}, 2, 1),
        # The first block's input needs no gradient.
        (lora_llama, STREAMED | {"activations": "recompute"}, 1, 2),
        (checkpointing_llama, STREAMED, 1, 1),
    ],
)
def test_blocks_share_a_graph_and_train_as_eager_ones(ranks, build, options, count, graphs):
    assert set(on_ranks(ranks, count, _train, build, options)) == {(graphs, 4)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(8, 16), nn.Linear(16, 8), nn.Dropout(0.3)
        self.scale = 1.0

    def forward(self, x):
        return x + self.scale * self.down(self.drop(self.up(x).tanh()))


def _pair(block=Block, **options):
    torch.manual_seed(0)
    plain = nn.Sequential(block(), block(), block()).to(device())
    ours = copy.deepcopy(plain)
    return plain, *prepare(ours, adamw(ours), compile=True, **STREAMED | options)


def _compare(plain, ours, *shapes):
    results = []
    for model in plain, ours:
        torch.manual_seed(1)
        model.zero_grad()
        loss = sum(model(torch.randn(*s, 8, device=device())).square().mean() for s in shapes)
        loss.backward()
        grads = [p.grad.clone() for p in model.parameters()]
        results.append((loss, grads, torch.rand(1, device=device())))
    torch.testing.assert_close(*results)


def test_generated_code_draws_eager_codes_numbers_also_when_recomputed():
    plain, ours, _ = _pair(activations="recompute")
    with counting_graphs(generate_code=True) as graphs:
        _compare(plain, ours, (4,))
    assert graphs


def test_varying_shapes_do_not_recompile_without_end():
    plain, ours, _ = _pair(activations="recompute")
    with counting_graphs() as graphs:
        _compare(plain, ours, (2, 3), (2, 4), (3, 5))
        count = len(graphs)
        _compare(plain, ours, *((2 + n % 3, n) for n in range(6, 16)))
    assert len(graphs) == count


def _accumulate_over_new_shapes(options):
    def loss(model, generator, step, rank):
        ids = models.tokens(generator, next(lengths))
        with torch.no_grad():
            model(input_ids=ids, use_cache=False)
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    case, loop = Case("", "", models.llama, loss), Loop(steps=1)
    with counting_graphs() as graphs, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be compiled")
        lengths = iter([6, 7])
        with mock.patch.object(GradSource, "leave_shards", side_effect=AssertionError):
            ours = train(case, loop, options | {"compile": True})
    lengths = iter([6, 6, 7, 7])
    assert_same(ours, train(case, loop))
    return len(graphs)


def test_compiling_between_micro_batches_leaves_the_gradients_in_their_shards(ranks):
    assert on_ranks(ranks, 2, _accumulate_over_new_shapes, STREAMED) == [4, 4]


def test_later_hooks_and_changes_take_effect():
    plain, ours, _ = _pair()
    seen = []
    with counting_graphs():
        _compare(plain, ours, (4,))
        for model in plain, ours:
            model[1].scale = 2.0
            model[2].up.register_forward_hook(lambda m, a, out: seen.append(m) or out * 3)
        _compare(plain, ours, (4,))
    assert seen == [plain[2].up, ours[2].up]


def hooked_between_forwards(model, part, x, checkpoint):
    """Return the gradients of two pending forwards, of which only the second has a hook."""
    model.zero_grad()
    call = partial(torch_checkpoint, model, use_reentrant=checkpoint == "reentrant")
    call = model if checkpoint is None else call
    torch.manual_seed(1)
    first = call(x).square().mean()
    hook = part.register_forward_hook(lambda module, args, output: None)
    second = call(2 * x).square().mean()
    hook.remove()
    with torch.no_grad():
        model(x)
    (first + second).backward()
    return [p.grad.clone() for p in model.parameters()]


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "saved tensors"])
def test_each_pending_forward_is_recomputed_as_it_ran(checkpoint):
    *both, _ = _pair(activations="keep" if checkpoint else "recompute")
    x = torch.randn(4, 8, device=device(), requires_grad=True)
    with counting_graphs() as graphs:
        results = [hooked_between_forwards(model, model[1].up, x, checkpoint) for model in both]
    torch.testing.assert_close(*results)
    assert graphs


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
def test_a_later_failure_to_compile_leaves_pending_forwards_their_graph():
    class Logs(Block):
        logs = False

        def forward(self, x):
            return super().forward(x * np.random.rand() if self.logs else x).tanh()

    results = []
    with counting_graphs() as graphs:
        for model in _pair(Logs, activations="recompute")[:2]:
            torch.manual_seed(1), np.random.seed(1)
            x, loss = torch.randn(4, 8, device=device(), requires_grad=True), 0
            for logs in False, True, False:
                for block in model:
                    block.logs = logs
                loss = loss + model(x).square().mean()
            loss.backward()
            results.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(*results)
    assert graphs


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("own_generator", [False, True])
def test_pythons_draws_are_those_of_eager_code(own_generator):
    class Draws(Block):
        def __init__(self):
            super().__init__()
            self.generator = random.Random(0)

        def forward(self, x):
            draw = self.generator.random() if own_generator else random.uniform(0.5, 1.5)
            return self.down(self.up(x) * draw)

    x, results = torch.randn(4, 8, device=device()), []
    for model in _pair(Draws, activations="keep")[:2]:
        random.seed(1)
        results.append((model(x), model(x), random.random(), model[0].generator.random()))
    torch.testing.assert_close(*results)


def test_a_recomputed_graph_gets_the_tensors_inside_an_argument():
    class Shifted(Block):
        def forward(self, x, context):
            return super().forward(x + context.shift)

    class Context:
        def __init__(self):
            self.shift = torch.randn(8, device=device())

    results = []
    with counting_graphs() as graphs:
        for model in _pair(Shifted, activations="recompute")[:2]:
            torch.manual_seed(1)
            x, context = torch.randn(4, 8, device=device(), requires_grad=True), Context()
            for block in model:
                x = block(x, context)
            x.square().mean().backward()
            results.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(*results)
    assert graphs


class Untraceable(Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


def test_a_block_that_cannot_be_compiled_runs_eagerly_with_one_note():
    plain, ours, _ = _pair(Untraceable)
    with pytest.warns(UserWarning, match="cannot be compiled") as notes:
        _compare(plain, ours, (4,), (5,))
    assert sum("cannot be compiled" in str(note.message) for note in notes) == 1


def test_a_compiled_run_resumes(tmp_path):
    def step(model, optimizer):
        torch.manual_seed(2)
        model(torch.ones(4, 8, device=device())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain, *first = _pair()
    optimizer, second = adamw(plain), _pair()[1:]
    with counting_graphs():
        step(*first)
        overbrim.save(tmp_path / "run", *first)
        overbrim.load(tmp_path / "run", *second)
        step(*second)
    step(plain, optimizer)
    step(plain, optimizer)
    torch.testing.assert_close(second[0].state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.parametrize("compile", [True, False])
def test_the_plan_has_room_for_a_blocks_gradients_only_if_they_come_at_once(compile):
    model, tokens, requests = deep_llama(), torch.zeros(1, 8, dtype=torch.long), []
    plan_for_gpu(
        None,
        model,
        adamw(model),
        overbrim.Config(precision="fp32", compile=compile, chunk_size=64),
        example_inputs={"input_ids": tokens, "labels": tokens},
        ranks=1,
        micro_batches=2,
        observe=lambda request, _: requests.append(request),
    )
    block_bytes = sum(param.nbytes for param in model.model.layers[0].parameters())
    assert requests[0].block_grad_bytes == block_bytes * compile


def test_settings_that_cannot_apply_are_refused():
    with pytest.raises(overbrim.InvalidInput, match="has none"):
        prepare(nn.Linear(2, 2), compile=True)
    with pytest.raises(overbrim.InvalidInput, match="compile='yes'"):
        overbrim.Config(compile="yes")
    with pytest.raises(overbrim.OverbrimError, match=r"(?i)leave fp8 at False"):
        prepare(deep_llama(), fp8=True)


# --- The program cannot tell that a block was compiled ---


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Outer(nn.Module):
    """Its two children can be compiled, whatever ``between`` does."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.notes = Inner(), Inner(), []

    def forward(self, x):
        return x + self.second(self.between(self.first(x)))


class KeepsAttribute(Outer):
    def between(self, hidden):
        self.notes = [hidden]
        return hidden


class KeepsInList(Outer):
    def between(self, hidden):
        self.notes.append(hidden)
        return hidden


class Branches(Outer):
    def between(self, hidden):
        return hidden if hidden.sum() > 0 else -hidden


class DrawsFromNumpy(Outer):
    def between(self, hidden):
        return hidden + torch.from_numpy(np.random.randn(8)).to(hidden)


class DrawsFromPython(Outer):
    def between(self, hidden):
        return hidden * random.random()


class CheckpointsAChild(Branches):
    def forward(self, x):
        return torch_checkpoint(self.second, self.between(self.first(x)), use_reentrant=False)


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize(
    "kind",
    [KeepsAttribute, KeepsInList, Branches, DrawsFromNumpy, DrawsFromPython, CheckpointsAChild],
)
def test_a_block_runs_as_written_and_its_children_are_compiled(kind, activations):
    results = []
    with counting_graphs() as graphs:
        for model in _pair(kind, activations=activations)[:2]:
            torch.manual_seed(1), np.random.seed(1), random.seed(1)
            loss = model(torch.randn(4, 8, device=device(), requires_grad=True)).square().mean()
            kept = [note for block in model for note in block.notes]
            for tensor in kept:
                tensor.retain_grad()
            loss.backward()
            grads = [each.grad.clone() for each in (*model.parameters(), *kept)]
            results.append((loss, grads, np.random.rand(), random.random()))
    torch.testing.assert_close(*results)
    assert len(graphs) == 1


def test_a_returned_inner_tensor_gets_its_whole_gradient():
    class Returns(Outer):
        def forward(self, pair):
            hidden = self.first(pair[0])
            return self.second(hidden), hidden

    results = []
    with counting_graphs(), pytest.warns(UserWarning, match="returns an inner tensor"):
        for model in _pair(Returns)[:2]:
            output, hidden = model((torch.ones(4, 8, device=device()),))
            results.append(torch.autograd.grad(output.sum() + hidden.sum(), hidden))
    torch.testing.assert_close(*results)


def _train_around_experts(options):
    """Transformers records the router's logits with a hook, so the experts run eagerly."""
    with counting_graphs() as graphs:
        check(models.MODELS["mixtral"], options | {"compile": True}, Loop(steps=2))
    return [any(name in graph.code for graph in graphs) for name in ("dot_product", "topk")]


def test_attention_is_compiled_around_experts_that_cannot_be(ranks):
    options = STREAMED | {"activations": "recompute"}
    assert on_ranks(ranks, 2, _train_around_experts, options) == [[True, False]] * 2


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "saved tensors"])
def test_a_hook_in_one_child_leaves_the_other_compiled(checkpoint):
    class Plain(Outer):
        between = staticmethod(torch.sin)

    *both, _ = _pair(Plain, activations="keep" if checkpoint else "recompute")
    x = torch.randn(4, 8, device=device(), requires_grad=True)
    with counting_graphs() as graphs:
        results = [hooked_between_forwards(m, m[1].first.up, x, checkpoint) for m in both]
    torch.testing.assert_close(*results)
    assert {"sin" in graph.code for graph in graphs} == {True, False}


def test_generate_stays_eager_and_evaluation_is_compiled():
    torch.manual_seed(0)
    plain = deep_llama().to(device()).eval()
    ours = prepare(copy.deepcopy(plain), compile=True, **STREAMED)[0]
    ids = models.tokens(torch.Generator().manual_seed(0))
    with counting_graphs() as graphs, torch.inference_mode():
        sampled = [m.generate(ids, max_new_tokens=3, do_sample=False) for m in (plain, ours)]
        assert torch.equal(*sampled) and not graphs
        torch.testing.assert_close(ours(ids).logits, plain(ids).logits)
        assert len(graphs) == 1
