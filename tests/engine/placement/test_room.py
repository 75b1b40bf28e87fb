"""Room for calls without gradients, and ``model.to("cpu")``, on a pretend GPU and on a real one."""

import copy
import gc
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import overbrim
from overbrim.chunks.transfers import Transfers
from overbrim.engine.preparation.api import engine_of
from tests.support import mixtures, quantized
from tests.support.graphs import replayer_of, replaying
from tests.support.metered import on_cpu, small_gpu
from tests.support.models import language_loss, llama
from tests.support.sampling import assert_samples_alike, prompts, sample, sharpened, step_both
from tests.support.training import PLANS, STATE_ON_DISK, adamw, on_ranks, place, prepare
from tests.support.training_cases import device


def wide():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
    return sharpened(quantized.wide_llama(**heads, use_cache=False))


def adapted():
    return quantized.with_lora(wide())


WEIGHT_BYTES = sum(param.nbytes for param in wide().parameters())


@contextmanager
def on_small_gpu(weights, build=wide, **options):
    """Yield twins, and the allocator of a GPU that would hold the weights so many times."""
    model, capacity = build(), int(weights * WEIGHT_BYTES)
    plain = copy.deepcopy(model)
    with small_gpu(capacity) as allocator:
        config = overbrim.Config(device_memory=capacity, chunk_size="32KiB", timeout=60, **options)
        yield overbrim.prepare(model, adamw(model), config), (plain, adamw(plain)), allocator


@contextmanager
def counting_uploads():
    sizes, stock = [], Transfers.upload

    def upload(self, source, into, after):
        sizes.append(into.nbytes)
        return stock(self, source, into, after)

    with mock.patch.object(Transfers, "upload", upload):
        yield sizes


def placements(model):
    return [chunk.placement for chunk in engine_of(model, "").chunks]


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict(), rtol=1e-4, atol=1e-4)


def alternates(weights, build):
    """The cache takes about as much as the weights, and training leaves far less."""
    with on_small_gpu(weights / place()[1] ** 0.5, build) as (ours, theirs, allocator):
        step_both(ours, theirs)
        trained, size = placements(ours[0]), {"length": 4, "rows": 40, "new": 4 + place()[0]}
        for step in (1, 2):
            with allocator:
                sampled = sample(ours[0], **size, output_logits=False)
            assert placements(ours[0]) != trained
            assert torch.equal(sampled[0], sample(theirs[0], **size)[0])
            step_both(ours, theirs, step)
            assert placements(ours[0]) == trained
        assert_same_weights(ours, theirs)
        assert allocator.failures == 0


@on_cpu
@pytest.mark.parametrize(
    ("count", "weights", "build"),
    [(1, 4, wide), (2, 4, wide), (1, 2.2, adapted), (2, 3.2, adapted)],
)
def test_the_cache_gets_room_and_training_gets_it_back(ranks, count, weights, build):
    on_ranks(ranks, count, alternates, weights, build)


@on_cpu
def test_weights_stay_for_evaluation_and_sampling_as_far_as_they_fit():
    with on_small_gpu(2.5, state="host") as (ours, theirs, allocator):
        ids = prompts(48, 4)["input_ids"]
        for model, optimizer in (ours, theirs):
            with allocator if model is ours[0] else nullcontext():
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert overbrim.stats(ours[0]).plan.streamed_parameters > 0
        with counting_uploads() as sizes, torch.no_grad():
            losses = []
            for _ in range(3):
                with allocator:
                    losses.append(ours[0](ids[:1, :8], labels=ids[:1, :8]).loss)
            with replaying():
                assert_samples_alike(ours[0], theirs[0], rows=1)
            torch.testing.assert_close(
                losses, [theirs[0](ids[:1, :8], labels=ids[:1, :8]).loss] * 3
            )
        assert sum(sizes) <= 1.05 * WEIGHT_BYTES
        assert replayer_of(ours[0]).replays == 5
        with allocator:
            ours[0](ids, labels=ids).loss.backward()
        assert allocator.failures == 0


@on_cpu
def test_training_leaves_room_for_the_gaps_that_moves_make():
    with on_small_gpu(4) as (ours, theirs, allocator):
        step_both(ours, theirs)
        before_bytes, allocator.gap_bytes = overbrim.stats(ours[0]).device_bytes, 32 << 10
        sample(ours[0], length=4, rows=40, new=4)
        step_both(ours, theirs, 1)
        assert overbrim.stats(ours[0]).device_bytes < before_bytes - 4 * allocator.gap_bytes
        assert_same_weights(ours, theirs)


@on_cpu
def test_kept_weights_make_way_for_code_that_is_not_planned():
    with on_small_gpu(2.5, state="host") as (ours, _, allocator):
        (model, optimizer), ids = ours, prompts(48, 4)["input_ids"]
        with allocator:
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        reserve_bytes = allocator.capacity - engine_of(model, "").migrator.plan.device_bytes
        sample(model, rows=1)
        assert allocator.free_bytes() >= 0.9 * reserve_bytes
        with allocator:
            hidden = model.model(ids).last_hidden_state
            with torch.no_grad():
                model(ids[:1, :8])
            hidden.sum().backward()
        assert allocator.failures == 0


@on_cpu
def test_a_new_plan_outlasts_a_return_that_an_edit_held_up():
    with on_small_gpu(3, lambda: wide().bfloat16(), precision="bf16") as (ours, _, allocator):
        (model, optimizer), migrator = ours, engine_of(ours[0], "").migrator
        for step, size in enumerate([(4, 1), (32, 6), (32, 6)]):
            if step == 1:  # Swap a moving average in, and out again.
                weights = [param.detach().clone() for param in model.parameters()]
                sample(model, length=4, rows=100, new=4)
                for param in model.parameters():
                    param.data.mul_(0.9)
                sample(model, length=4, rows=100, new=4)
                for param, values in zip(model.parameters(), weights, strict=True):
                    param.data.copy_(values)
            ids = prompts(*size)["input_ids"]
            with allocator:
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert placements(model) == list(migrator.plan.placements)


@on_cpu
def test_spare_host_buffers_make_way_for_activations():
    with on_small_gpu(4, host_memory=12 * WEIGHT_BYTES) as (ours, theirs, _):
        step_both(ours, theirs)
        sample(ours[0], length=4, rows=40, new=4)
        step_both(ours, theirs, 1)
        tiers = engine_of(ours[0], "").tiers
        assert tiers.runtime.spare.nbytes > 0
        with mock.patch("overbrim.memory.activation_store._SLACK_BYTES", 0):
            assert tiers.activations.place(12 * WEIGHT_BYTES - tiers.on_host.claimed_bytes) is None


@on_cpu
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_base_under_a_merge_is_not_kept():
    """``torch.tensor`` reads a present weight without asking."""
    with on_small_gpu(8, adapted, quantize="nf4") as ((model, _), _, _), torch.no_grad():
        layer = model.get_base_model().model.layers[0].self_attn.q_proj
        wanted = layer.weight + layer.get_delta_weight("default")
        model(**prompts())
        assert engine_of(model, "").param_fetcher.kept
        model.merge_adapter()
        for call in (lambda: None, lambda: model(**prompts()), lambda: sample(model)):
            call()
            assert torch.equal(torch.tensor(layer.weight), wanted)


@on_cpu
def test_a_call_that_cannot_fit_is_refused_and_training_goes_on():
    with on_small_gpu(3) as (ours, theirs, _):
        step_both(ours, theirs)
        before, ran = placements(ours[0]), []
        ours[0].model.embed_tokens.register_forward_hook(lambda *_: ran.append(1))
        with pytest.raises(overbrim.DoesNotFit, match="3 rows of 5 tokens and 2,000 new ones"):
            sample(ours[0], new=2000)
        with pytest.raises(overbrim.DoesNotFit, match="batch of 600 x 40"), torch.no_grad():
            ours[0](**prompts(40, 600))
        assert (placements(ours[0]), ran) == (before, [])
        step_both(ours, theirs, 1)
        assert_same_weights(ours, theirs)


@on_cpu
def test_room_grows_with_a_long_completion():
    with on_small_gpu(4) as (ours, theirs, allocator):
        step_both(ours, theirs)
        size = {"length": 3, "rows": 32, "new": 9}
        with allocator, mock.patch("overbrim.engine.inference.generation._FIRST_TOKENS", 2):
            sampled = sample(ours[0], **size, output_logits=False)
        assert torch.equal(sampled[0], sample(theirs[0], **size)[0])


@on_cpu
def test_a_reference_model_takes_room_from_the_policy():
    with on_small_gpu(5) as (ours, theirs, allocator):
        config = overbrim.Config(device_memory=allocator.capacity, chunk_size="32KiB")
        reference, size = overbrim.prepare(wide(), None, config)[0], {"rows": 40, "new": 4}
        step_both(ours, theirs)
        trained = placements(ours[0])
        with allocator:
            sampled = sample(reference, **size, output_logits=False)
        assert torch.equal(sampled[0], sample(wide(), **size)[0])
        assert placements(ours[0]) != trained
        step_both(ours, theirs, 1)
        assert placements(ours[0]) == trained
        assert_same_weights(ours, theirs)


@on_cpu
def test_sampling_while_a_graph_awaits_its_backward():
    with on_small_gpu(4) as (ours, theirs, _):
        for model, optimizer in (ours, theirs):
            loss = language_loss(model, torch.Generator().manual_seed(0), 0, 0)
            sample(model, length=4, rows=40, new=4)
            loss.backward()
            optimizer.step()
        assert_same_weights(ours, theirs)


@on_cpu
@pytest.mark.parametrize("parked", [False, True])
def test_memory_that_another_library_takes_is_not_planned_for(parked):
    with on_small_gpu(5) as (ours, theirs, allocator):
        with allocator:
            language_loss(ours[0], torch.Generator(), 0, 0).backward()
        ours[1].zero_grad()
        step_both(ours, theirs)
        full_bytes = overbrim.stats(ours[0]).device_bytes
        if parked:
            move(ours[0], "cpu")
        taken_bytes = 2 * WEIGHT_BYTES if parked else allocator.free_bytes() - 4096
        with allocator:
            taken = torch.empty(taken_bytes, dtype=torch.uint8)
        move(ours[0], device())
        with allocator:
            language_loss(ours[0], torch.Generator().manual_seed(0), 0, 0).backward()
        ours[1].zero_grad()
        step_both(ours, theirs, 1)
        assert overbrim.stats(ours[0]).device_bytes < full_bytes
        del taken
        step_both(ours, theirs, 2)
        assert overbrim.stats(ours[0]).device_bytes == full_bytes
        assert_same_weights(ours, theirs)


# --- model.to("cpu") ---


def move(model, where):
    """Without a GPU the device tier is on the CPU too, so ``to`` has nothing to tell apart."""
    room = engine_of(model, "").room
    if torch.cuda.is_available():
        assert model.to(where) is model
    elif where == "cpu":
        room.park()
    elif room.is_parked:
        room.unpark()


def generic(model):
    return torch.optim.Adafactor(model.parameters(), lr=1e-2)


CASES = {name: (llama, adamw, plan) for name, plan in PLANS.items()}
CASES |= {
    "bf16": (llama, adamw, {"precision": "bf16", "activations": "recompute", "moments": "int8"}),
    "disk": (llama, adamw, STATE_ON_DISK),
    "another optimizer": (llama, generic, {}),
    "rank-local": (llama, adamw, {"ignore": ["model.norm.weight"], "precision": "bf16"}),
    "lora": (adapted, adamw, {}),
    "quantized experts": (mixtures.adapted, adamw, {"quantize": "nf4", "chunk_size": "16KiB"}),
}


def train_with_moves(name, moves, folder):
    (build, optimizer_for, options), generator = (
        CASES[name],
        torch.Generator().manual_seed(place()[0]),
    )
    torch.manual_seed(0)
    model = build()
    model, optimizer = prepare(model, optimizer_for(model), **options)

    def there_and_back(while_there=lambda: None):
        if moves:
            before = placements(model)
            move(model, "cpu")
            assert overbrim.stats(model).device_bytes == 0
            while_there()
            move(model, device())
            assert placements(model) == before

    def save_and_load():
        overbrim.save(folder / "parked", model, optimizer)
        overbrim.load(folder / "parked", model, optimizer)

    there_and_back()
    for step in range(2):
        for _ in range(2):
            language_loss(model, generator, step, 0).backward()
            there_and_back()
        optimizer.step()
        optimizer.zero_grad()
        there_and_back(save_and_load)
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def goes_on_bit_for_bit(name, folder):
    results = (train_with_moves(name, moves, folder) for moves in (True, False))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.any_device
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_bit_for_bit_after_a_move_to_the_cpu(ranks, tmp_path, name, count):
    on_ranks(ranks, count, goes_on_bit_for_bit, name, tmp_path)


def one_rank_stays_away():
    """It serves the other rank's all-gathers and reduces with no scratch buffer."""
    torch.manual_seed(0)
    plain = llama().to(device())
    model = copy.deepcopy(plain)
    model, optimizer = prepare(model, adamw(model), weights="streamed")
    generator, plain_optimizer = torch.Generator(), adamw(plain)
    if place()[0]:
        move(model, "cpu")
    for seed in range(2):
        (language_loss(plain, generator.manual_seed(seed), 0, 0) / 2).backward()
        if not place()[0]:
            language_loss(model, generator.manual_seed(seed), 0, 0).backward()
    torch.distributed.barrier()
    move(model, device())
    optimizer.step()
    plain_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_one_rank_may_move_alone(ranks):
    ranks(2).run(one_rank_stays_away)


@pytest.mark.any_device
def test_what_a_model_on_the_cpu_refuses():
    model = llama()
    model, optimizer = prepare(model, adamw(model), state="host")
    loss = language_loss(model, torch.Generator(), 0, 0)
    with pytest.raises(overbrim.Unsupported, match="while a graph holds its weights"):
        move(model, "cpu")
    loss.backward()
    move(model, "cpu")
    ids = prompts()["input_ids"]
    for call in (
        optimizer.step,
        lambda: model(ids),
        lambda: model.model(ids),
        lambda: sample(model),
    ):
        with pytest.raises(overbrim.Unsupported, match=r"on the CPU, where .* Call model\.to"):
            call()
    move(model, device())
    optimizer.step()


@pytest.mark.any_device
@pytest.mark.parametrize("has_disk", [False, True])
def test_a_host_that_is_too_small(tmp_path, has_disk):
    model, disk = wide(), {"disk_dir": tmp_path} if has_disk else {}
    plain = copy.deepcopy(model).to(device())
    ours = prepare(
        model,
        adamw(model),
        host_memory=2 * WEIGHT_BYTES,
        device_memory="1GiB",
        chunk_size="32KiB",
        **disk,
    )
    theirs = plain, adamw(plain)
    step_both(ours, theirs)
    with (
        nullcontext() if has_disk else pytest.raises(overbrim.DoesNotFit, match="Nothing has moved")
    ):
        move(model, "cpu")
    assert overbrim.stats(model).host_bytes <= 2 * WEIGHT_BYTES
    assert (overbrim.stats(model).device_bytes == 0) == has_disk
    move(model, device())
    step_both(ours, theirs, 1)
    torch.testing.assert_close(
        model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4, check_device=False
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "optimizer_for", [adamw, generic, lambda m: torch.optim.SGD(m.parameters(), 1e-3, 0.9)]
)
def test_no_gpu_memory_is_left(optimizer_for):
    model = quantized.wide_llama(hidden_size=1024, intermediate_size=4096, num_attention_heads=8)
    model.register_buffer("table", torch.zeros(1 << 24))
    model, optimizer = overbrim.prepare(model, optimizer_for(model))
    language_loss(model, torch.Generator(), 0, 0).backward()
    optimizer.step()
    tokens = sample(model)[0].cpu()
    gc.collect()
    held_bytes = overbrim.stats(model).device_bytes + model.table.nbytes
    before_bytes = torch.cuda.memory_allocated()
    model.cpu()
    assert before_bytes - torch.cuda.memory_allocated() >= held_bytes
    assert model.table.is_cpu
    with pytest.raises(overbrim.Unsupported, match="cannot be moved alone"):
        model.lm_head.cuda()
    assert torch.equal(sample(model.cuda())[0].cpu(), tokens)
