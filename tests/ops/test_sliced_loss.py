"""The language-model loss in slices, against the same model with Transformers' own."""

import copy
import gc
import weakref

import peft
import pytest
import torch

import overbrim
from overbrim.ops import sliced_loss as slicing
from tests.support.metered import Allocator, small_gpu
from tests.support.models import MODELS, VOCAB, gpt2, llama, tokens
from tests.support.training import STREAMED, adamw, check, on_ranks, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the CPU's allocations")
HEIGHT = 4  # The last slice of most batches is shorter.


@pytest.fixture(autouse=True)
def slices(monkeypatch):
    """The heights of the logits that were cut up."""
    seen, real = [], slicing._in_slices

    def spy(stock, *args, **kwargs):
        seen.append((args[0] if args else kwargs["logits"]).shape[:-1].numel())
        return real(stock, *args, **kwargs)

    monkeypatch.setattr(slicing, "_SLICE_NUMEL", HEIGHT * VOCAB)
    monkeypatch.setattr(slicing, "_in_slices", spy)
    return seen


def pair(build=llama, dtype=torch.float32):
    torch.manual_seed(0)
    plain = build().to(device(), dtype)
    ours = copy.deepcopy(plain)
    slicing.slice_losses(ours, "recompute", None)
    return ours, plain


def batch(length=9):
    ids = tokens(torch.Generator().manual_seed(1), length)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


ARGUMENTS = {
    "masked": lambda labels: {},
    "counted": lambda labels: {"num_items_in_batch": 37},
    "counted_on_the_host": lambda labels: {"num_items_in_batch": torch.tensor([37])},
    "shifted": lambda labels: {"shift_labels": labels.flip(1)},
    "other_ignored": lambda labels: {"labels": labels.clamp(min=7), "ignore_index": 7},
    "labels_on_the_host": lambda labels: {"labels": labels.cpu()},
    "all_ignored": lambda labels: {"labels": torch.full_like(labels, -100)},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_gradient_of_the_logits_is_bit_equal(slices, name, dtype):
    labels = batch()["labels"]
    arguments = {"labels": labels, "vocab_size": VOCAB} | ARGUMENTS[name](labels)
    logits = torch.randn(*labels.shape, VOCAB, device=device()).to(dtype).requires_grad_()
    ours, plain = (model.loss_function(logits, **arguments) for model in pair())
    assert slices == [labels.numel()]
    torch.testing.assert_close(ours, plain, equal_nan=True)
    found, expected = (torch.autograd.grad(loss.sum() * 333, logits) for loss in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_so_it_is_with_long_rows_of_odd_length(monkeypatch, slices):
    vocab = 50_257
    monkeypatch.setattr(slicing, "_SLICE_NUMEL", 7 * vocab)
    labels = torch.randint(vocab, (2, 15), device=device())
    logits = torch.randn(2, 15, vocab, device=device(), requires_grad=True)
    losses = [model.loss_function(logits, labels, vocab) for model in pair()]
    assert slices and torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


def edit_logits_and_labels(model):
    inputs = batch()
    output = model(**inputs, shift_labels=inputs["labels"])
    output.logits.detach().zero_()
    # Plain PyTorch has saved the labels, and refuses an edit of them.
    if hasattr(model, "_loss_function"):
        inputs["labels"].zero_()
    output.loss.backward()


def use_the_logits_too(model):
    output = model(**batch())
    (output.loss + output.logits.logsumexp(-1).square().mean()).backward()


def go_back_twice(model):
    loss = model(**batch()).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def penalize_the_gradient(model):
    (grad,) = torch.autograd.grad(model(**batch()).loss, model.lm_head.weight, create_graph=True)
    grad.square().sum().backward()


def under_autocast(model):
    with torch.autocast(device().type, torch.bfloat16):
        loss = model(**batch()).loss
    loss.backward()


def recompute_the_model(model):
    overbrim.recompute(lambda: model(**batch(), use_cache=False).loss, offload=True).backward()


@pytest.mark.parametrize(
    "use",
    [
        edit_logits_and_labels,
        use_the_logits_too,
        go_back_twice,
        penalize_the_gradient,
        under_autocast,
        recompute_the_model,
    ],
)
def test_any_use_gives_plain_gradients(slices, use):
    ours, plain = pair()
    use(ours), use(plain)
    assert slices
    torch.testing.assert_close(gradients(ours), gradients(plain))


def test_evaluation_gives_the_same_loss(slices):
    with torch.inference_mode():
        ours, plain = (model(**batch()) for model in pair(gpt2))
    assert slices
    torch.testing.assert_close((ours.loss, ours.logits), (plain.loss, plain.logits))


def test_transforms_and_compiled_code_get_the_whole_loss(slices):
    labels = batch()["labels"]
    logits = torch.randn(*labels.shape, VOCAB, device=device())
    found = []
    for model in pair():

        def loss(logits, model=model):
            return model.loss_function(logits, labels, VOCAB)

        compiled = torch.compile(loss, backend="eager", fullgraph=True)
        batched = torch.vmap(loss)(torch.stack([logits, -logits]))
        found.append((torch.func.grad(loss)(logits), batched, compiled(logits)))
    assert not slices
    torch.testing.assert_close(*found)


def test_another_loss_stays_the_users(slices):
    ours, plain = pair()
    ours.loss_type = plain.loss_type = "ForMaskedLM"
    assert torch.equal(ours(**batch()).loss, plain(**batch()).loss)
    plain.loss_function = lambda logits, **others: logits.sum()
    slicing.slice_losses(plain, "recompute", None)
    output = plain(**batch())
    assert torch.equal(output.loss, output.logits.sum())
    assert not slices


def test_too_few_labels_raise_the_usual_error():
    inputs = batch() | {"labels": batch(4)["labels"]}
    for model in pair():
        with pytest.raises(ValueError, match=r"batch_size \(18\) to match target batch_size \(8\)"):
            model(**inputs)


@pytest.mark.parametrize(
    ("activations", "spare_bytes", "expected"),
    [
        ("keep", 1, []),
        ("auto", None, []),
        ("auto", 1 << 30, []),
        ("auto", 3 * 12 * 12 * VOCAB, [18, 8]),  # Twelve tokens are a third of it.
        ("auto", -1, [8, 18, 8]),
        ("offload", None, [8, 18, 8]),
    ],
)
def test_slicing_starts_when_memory_is_short_and_stays(slices, activations, spare_bytes, expected):
    model = llama().to(device())
    slicing.slice_losses(model, activations, spare_bytes)
    for length in (4, 9, 4, 2):
        model(**batch(length))
    assert slices == expected


def check_sliced(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slicing, "_SLICE_NUMEL", HEIGHT * VOCAB)
        check(MODELS[name], STREAMED | {"activations": "recompute", "chunk_size": 2000})


@pytest.mark.parametrize("name", ["llama", "llama_recomputed", "gpt2", "mixtral"])
@pytest.mark.parametrize("count", [1, 2])
def test_training_matches_plain_pytorch(ranks, slices, count, name):
    on_ranks(ranks, count, check_sliced, name)
    assert slices or count > 1


def test_a_model_under_peft_is_found_and_not_kept_alive(slices):
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    prepare(model, activations="recompute")
    model(**batch())
    assert slices
    inner = weakref.ref(model.get_base_model())
    del model
    gc.collect()
    assert inner() is None


def wide_llama():
    torch.manual_seed(0)
    return llama(vocab_size=4096, use_cache=False)


WIDE_IDS = torch.arange(512).view(4, 128)
WIDE_BATCH, WIDE_LOGITS = {"input_ids": WIDE_IDS, "labels": WIDE_IDS}, 512 * 4096


@on_cpu
def test_slices_take_a_third_of_the_memory(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_NUMEL", WIDE_LOGITS // 32)
    peaks = []
    for model in pair(wide_llama, torch.bfloat16):
        with Allocator(1 << 40) as allocator:
            model(**WIDE_BATCH).loss.backward()
        peaks.append(allocator.highest / WIDE_LOGITS)
    assert 4 <= peaks[0] < 5 and 12 <= peaks[1] < 13


@on_cpu
def test_auto_trains_what_would_not_fit_and_the_planner_knows(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_NUMEL", WIDE_LOGITS // 32)
    capacity = 8 * WIDE_LOGITS
    config = overbrim.Config(device_memory=capacity, precision="bf16")
    model = wide_llama()
    optimizer = adamw(model)
    with small_gpu(capacity) as allocator:
        forecast = overbrim.plan(model, optimizer, config, example_inputs=WIDE_BATCH)
        overbrim.prepare(model, optimizer, config)
        losses = []
        for _ in range(3):
            with allocator:
                loss = model(**WIDE_BATCH).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses == sorted(losses, reverse=True) and not allocator.failures
    assert forecast.peak_device_bytes == pytest.approx(allocator.highest, rel=0.1)
