import copy
import functools
import gc
import inspect
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import overbrim
from overbrim.blocks import offloaded_tensors
from overbrim.blocks.host import BlockCall
from overbrim.memory.runtime import runtime_for
from overbrim.planner.activation_profile import Mode
from overbrim.platform.torch_private import internals
from tests.blocks.driving import Count, Driver, assert_identical, gradients
from tests.support import training
from tests.support.models import llama, tokens
from tests.support.training_cases import Case, _regress, device

pytestmark = pytest.mark.any_device
dropping = pytest.mark.parametrize("mode", [Mode.RECOMPUTE, Mode.OFFLOAD])
CHECKPOINTS = [
    functools.partial(checkpoint, use_reentrant=False),
    functools.partial(checkpoint, use_reentrant=True),
    overbrim.recompute,
]
LOSSES = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 20), nn.Linear(20, 7)

    def forward(self, x):
        return self.down(self.up(x).sin())


def stack(kind=Block):
    torch.manual_seed(0)
    return nn.Sequential(kind(), kind(), kind()).to(device())


def noisy_llama(**changes):
    return llama(attention_dropout=0.2, attn_implementation="eager", **changes).to(device())


def rows():
    return torch.randn(5, 7, device=device(), requires_grad=True) * 1


@pytest.mark.parametrize("mode", Mode)
def test_what_is_done_and_reported(mode):
    model, storages = stack(), []
    driver = Driver(model, mode)
    model[1].down.register_forward_pre_hook(
        lambda _, args: storages.append(StorageWeakRef(args[0].untyped_storage()))
    )
    with torch.no_grad():
        model(rows())
    with Count(torch.ops.aten.addmm) as products:
        out = model(rows())
        assert storages[1].expired() == (mode is not Mode.KEEP)
        out.sum().backward()
    assert driver.asked == [0, 1, 2]
    assert driver.calls == [BlockCall(mode, 140, None if mode is Mode.KEEP else 800)] * 3
    assert products.count == (6 if mode is Mode.KEEP else 9)  # The last is not recomputed.
    assert runtime_for(torch.empty(0, device=device()).device).pinned.nbytes == (
        3 * 140 if mode is Mode.OFFLOAD else 0
    )


def test_keep_sets_no_saved_tensor_hooks():
    model, seen = stack(), []
    Driver(model, Mode.KEEP)
    model[0].up.register_forward_hook(lambda *_: seen.append(internals.saved_tensor_hooks()))
    model(rows())
    assert seen == [None]


def test_the_last_input_is_sent_for_when_backward_starts():
    model, early = stack().append(nn.Tanh()), []
    Driver(model, Mode.OFFLOAD)
    out = model(rows())
    newest = offloaded_tensors._newest[runtime_for(out.device)]
    out.grad_fn.register_hook(lambda *_: early.append(newest()._prefetched is not None))
    out.sum().backward()
    assert early == [True]


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(7, momentum=None)
        nn.utils.spectral_norm(self.up)

    def forward(self, x):
        return F.dropout(self.norm(super().forward(x)), 0.2, self.training)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        noise = torch.rand(7, generator=self.generator).to(x.device)
        return super().forward(x * self.calls * noise)


def note_loss(loss):
    LOSSES.append(loss)


class GlobalLoss(Block):
    def forward(self, x):
        note_loss(self.up(x).square().mean())
        return super().forward(x)


class ClassCounter(Block):
    calls = 0

    def __init__(self):
        super().__init__()
        ClassCounter.calls = 0

    def forward(self, x):
        ClassCounter.calls += 1
        return super().forward(x / self.calls)


class Leaky(Block):
    def forward(self, x):
        return F.rrelu(super().forward(x), training=True)


@torch.compile(backend="aot_eager", fullgraph=True)
def compiled_activation(x):
    return F.dropout(x.sin().tanh(), 0.2)


class PartlyCompiled(Block):
    def forward(self, x):
        return self.down(compiled_activation(self.up(x)))


class EditsInput(Block):
    def forward(self, x):
        return super().forward(x.mul_(2))


class DecaysWeight(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


class LargeAverage(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(10_000, 7))

    def forward(self, x):
        self.average[:5].data.lerp_(x.detach(), 0.5)
        return super().forward(x + self.average[0])


class Hooked(Block):
    """The hooks are made in ``__init__``, so the block's own code does not name their list."""

    def __init__(self, hook=lambda module, args, out: LOSSES.append(out.mean())):
        super().__init__()
        self.up.register_forward_hook(hook)


class HookSaves(Hooked):
    def __init__(self):
        super().__init__(lambda module, args, out: LOSSES.append(out.square().mean()))


class HookReplaces(Hooked):
    def __init__(self):
        super().__init__(lambda module, args, out: out + 1)


class HookEdits(Hooked):
    def __init__(self):
        super().__init__(lambda module, args, out: [out.add_(1), None][1])


RECOMPUTED = [Normed, Counting, GlobalLoss, ClassCounter, Hooked, PartlyCompiled]
MOVED = [Leaky, EditsInput, DecaysWeight, LargeAverage, HookSaves, HookReplaces, HookEdits]


def two_steps(model):
    LOSSES.clear()
    for _ in range(2):
        loss = model.train()(rows()).square().sum() + sum(LOSSES)
        LOSSES.clear()
        model.eval()
        loss.backward(retain_graph=True)
        loss.backward()
    return gradients(model), model.state_dict(), len(LOSSES), torch.rand(1)


@dropping
@pytest.mark.parametrize("kind", RECOMPUTED + MOVED)
def test_side_effects_happen_once(kind, mode):
    plain, model = two_steps(stack(kind)), stack(kind)
    driver = Driver(model, mode)
    assert_identical(two_steps(model), plain)
    assert driver.modes() == {mode if kind in RECOMPUTED else Mode.OFFLOAD}


def test_a_block_that_cannot_be_replayed_still_frees_its_activations():
    model, storages = stack(DecaysWeight), []
    Driver(model, Mode.RECOMPUTE)
    model[1].down.register_forward_pre_hook(
        lambda _, args: storages.append(StorageWeakRef(args[0].untyped_storage()))
    )
    out = model(rows())
    assert storages[0].expired()
    with Count(torch.ops.aten.sin) as sines:
        out.sum().backward()
    assert sines.count == 0


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_inside_a_checkpoint_blocks_pass_through(wrap):
    model = stack()
    driver = Driver(model, Mode.OFFLOAD)
    with Count(torch.ops.aten.sin) as sines:
        wrap(model, rows()).sum().backward()
    assert (driver.asked, driver.calls, sines.count) == ([], [], 6)


@dropping
@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_a_block_that_checkpoints_is_not_recomputed_again(wrap, mode):
    class Checkpoints(Block):
        def forward(self, x):
            return wrap(super().forward, x).tanh()

    plain, model = two_steps(stack(Checkpoints)), stack(Checkpoints)
    driver = Driver(model, mode)
    assert_identical(two_steps(model), plain)
    with Count(torch.ops.aten.sin) as sines:
        model(rows()).sum().backward()
    assert sines.count == 6
    assert driver.modes() == {Mode.KEEP if mode is Mode.RECOMPUTE else mode}


@dropping
def test_a_cache_and_recorded_outputs(mode):
    def run(mode):
        torch.manual_seed(0)
        model = noisy_llama()
        driver, ids = Driver(model, mode), tokens(torch.Generator().manual_seed(0))
        cache = model(ids, use_cache=True).past_key_values
        asked = {"output_attentions": True, "output_hidden_states": True}
        names = inspect.signature(model.forward).parameters
        asked["cache" if "cache" in names else "past_key_values"] = cache
        out = model(ids, labels=ids, **asked)
        (out.loss + out.attentions[0].square().sum()).backward()
        assert driver.modes() == {mode}
        keys = [layer.keys for layer in cache.layers]
        return gradients(model.model.layers), keys, out.attentions, out.hidden_states

    assert_identical(run(mode), run(Mode.KEEP))


@dropping
def test_a_cache_that_is_edited_in_place(mode):
    class Cached(Block):
        def forward(self, x, cache, index):
            cache.states[index].add_(1)
            return super().forward(x + cache.states[index])

    def run(mode):
        model = stack(Cached)
        driver, x = Driver(model, mode), rows()
        cache = SimpleNamespace(states=[torch.zeros(7, device=device()) for _ in model])
        for index in (0, 1, 2, 0):
            x = model[index](x, cache, index)
        x.sum().backward(retain_graph=True)
        x.sum().backward()
        assert driver.modes() == {mode}
        return gradients(model), cache.states

    assert_identical(run(mode), run(Mode.KEEP))


def test_a_graph_with_a_cache_is_freed_without_a_backward():
    model = llama().to(device())
    Driver(model, Mode.RECOMPUTE)
    out = model(tokens(torch.Generator()), use_cache=True)
    storage = StorageWeakRef(out.past_key_values.layers[0].keys.untyped_storage())
    logits = out.logits
    del out
    assert storage.expired()
    assert logits.grad_fn is not None


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_transformers_checkpoints(reentrant):
    def run(forced):
        torch.manual_seed(0)
        model, storages = noisy_llama(use_cache=False), []
        driver = Driver(model, Mode.OFFLOAD, forced=forced)
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
        model.model.layers[1].register_forward_pre_hook(
            lambda _, args: storages.append(StorageWeakRef(args[0].untyped_storage()))
        )
        ids = tokens(torch.Generator().manual_seed(0))
        loss = model(ids, labels=ids).loss
        assert storages[0].expired() == (forced is Mode.OFFLOAD)
        loss.backward()
        assert (driver.asked, driver.calls) == ([], [])
        return gradients(model.model.layers)

    assert_identical(run(Mode.OFFLOAD), run(None))


def test_the_model_stays_itself_and_copies_are_plain():
    model = stack()
    signature = inspect.signature(model[0].forward)
    driver = Driver(model, Mode.RECOMPUTE)
    assert (type(model[0]), inspect.signature(model[0].forward)) == (Block, signature)
    assert_identical(model.state_dict(), stack().state_dict())
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        copied(rows()).sum().backward()
        assert copied[0].up.weight.grad is not None
    assert driver.asked == []


@dropping
def test_the_model_is_freed_without_the_collector(mode):
    gc.disable()
    try:
        model = stack()
        Driver(model, mode)
        model(rows()).sum().backward()
        model(rows())
        block = weakref.ref(model[0])
        del model
        assert block() is None
    finally:
        gc.enable()


def in_place(model, **options):
    for block in model:
        block.compile(**options)


def wrapped(model, **options):
    for index, block in enumerate(model):
        model[index] = torch.compile(block, **options)


def forward_only(model, **options):
    for block in model:
        block.forward = torch.compile(block.forward, **options)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("compile_blocks", [in_place, wrapped, forward_only])
def test_compiled_blocks_share_one_graph(compile_blocks, before):
    torch.compiler.reset()
    graphs, model = [], stack()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if before:
        compile_blocks(model, **options)
    driver = Driver(model, Mode.KEEP)
    if not before:
        compile_blocks(model, **options)
    for driver.mode in Mode:
        plain = two_steps(stack())
        stack()  # for the same random rows
        model.zero_grad()
        assert_identical(two_steps(model)[0], plain[0])
        assert [call.mode for call in driver.calls[-6:]] == [driver.mode] * 6
    assert len(graphs) == 1


@pytest.mark.parametrize("compile_blocks", [in_place, wrapped, forward_only])
def test_compiled_blocks_with_streamed_weights(compile_blocks):
    torch.compiler.reset()
    drivers = []

    def loss(model, *args):
        if not drivers:
            drivers.append(Driver(model, Mode.OFFLOAD))
            compile_blocks(model, backend="aot_eager", fullgraph=True)
        return _regress(model, *args)

    loop, options = training.Loop(2), training.STREAMED | {"chunk_size": 64, "activations": "keep"}
    ours = training.train(Case("", "", stack, loss), loop, options)
    ours.weights = {name.replace("_orig_mod.", ""): value for name, value in ours.weights.items()}
    training.assert_same(ours, training.train(Case("", "", stack, _regress), loop))
    assert drivers[0].asked == [0, 1, 2] * 4


@pytest.mark.parametrize("forced", [None, Mode.RECOMPUTE])
def test_a_model_compiled_whole_is_broken_up_only_on_request(forced):
    torch.compiler.reset()
    plain, model = two_steps(stack()), stack()
    driver = Driver(model, Mode.RECOMPUTE, forced=forced)
    compiled = torch.compile(model, backend="eager", fullgraph=forced is None)
    assert_identical(two_steps(compiled)[0], plain[0])
    assert driver.modes() == ({forced} if forced else set())
