"""``generate`` with the hooks off, against a model that was never prepared."""

import copy
import sys

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.engine import engine_of
from tests.support import mixtures, quantized
from tests.support.metered import on_cpu
from tests.support.models import MODELS, gpt2, llama
from tests.support.sampling import assert_samples_alike, prompts, sample, step_both, twins
from tests.support.training import PLANS, on_ranks, place
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


def python_calls(model):
    calls = []
    sample(model)
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" else None)
    try:
        sample(model, new=16)
    finally:
        sys.setprofile(None)
    return len(calls)


@on_cpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("adapted", [False, True])
def test_resident_weights_cost_few_python_calls(precision, adapted):
    def build():
        model = llama(num_hidden_layers=6)
        model.to(torch.bfloat16 if adapted and precision == "bf16" else torch.float32)
        return quantized.with_lora(model) if adapted else model

    (model, _), (plain, _) = twins(build, precision=precision, activations="recompute")
    assert python_calls(model) <= 1.25 * python_calls(plain)


@on_cpu
def test_a_mixture_costs_few_python_calls():
    (model, _), (plain, _) = twins(mixtures.qwen)
    assert python_calls(model) <= 1.25 * python_calls(plain)
    assert_samples_alike(model, plain)


def alternates(build, options):
    ours, theirs = twins(build, **options)
    for step in range(2):
        assert_samples_alike(ours[0], theirs[0], new=3 + 2 * place()[0], do_sample=step > 0)
        step_both(ours, theirs, step)
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict(), check_device=False)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("plan", PLANS)
def test_sampling_between_steps(ranks, plan, count):
    on_ranks(ranks, count, alternates, gpt2, PLANS[plan])


def test_an_encoder_and_a_decoder():
    (model, _), (plain, _) = twins(MODELS["t5"].build)
    assert_samples_alike(model, plain, decoder_start_token_id=0)


def test_a_generate_that_is_no_method_is_left_alone():
    class Static(torch.nn.Linear):
        generate = staticmethod(abs)

    assert overbrim.prepare(Static(2, 2))[0].generate(-1) == 1


def test_a_wrapper_that_has_no_config():
    class Wrapper(torch.nn.Module, hf.GenerationMixin):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def generate(self, **arguments):
            return self.inner.generate(**arguments)

    (model, _), (plain, _) = twins(Wrapper)
    assert_samples_alike(model, plain)


def test_a_cast_that_forward_refuses_is_refused():
    (model, _), _ = twins(llama)
    with pytest.raises(overbrim.Unsupported, match="float64"):
        sample(model.double())


def fields_of(model):
    return [
        {name: list(x.items()) if isinstance(x, dict) else x for name, x in vars(module).items()}
        for module in model.modules()
    ]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_hooks_come_back_after_an_error(error):
    def fail(module, args):
        if args[0].size(1) == 1:
            raise error

    (model, _), _ = twins(mixtures.adapted, precision="bf16", activations="recompute")
    sample(model)
    model.get_base_model().model.norm.register_forward_pre_hook(fail)
    before, classes = fields_of(model), [type(param) for param in model.parameters()]
    with pytest.raises(error):
        sample(model)
    assert fields_of(model) == before
    assert [type(param) for param in model.parameters()] == classes


def _through_data(model):
    model.lm_head.weight.data.mul_(0.5)


def _written_back(model):
    model.lm_head.weight.copy_(model.lm_head.weight * (torch.arange(16, device=device()) > 3))


EDITS = {
    "in place": lambda model: model.lm_head.weight.mul_(0.5),
    "data": _through_data,
    "parameters": lambda model: [*model.parameters()][-1].mul_(0.5),
    "write-back": _written_back,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_inside_generate_reaches_the_exact_master(edit):
    (model, _), (plain, _) = twins(llama, precision="bf16")
    _, before, _ = sample(model, new=3, do_sample=False)

    def once(module, args):
        if args[0].size(1) == 1:
            handle.remove()
            EDITS[edit](model)

    handle = model.model.norm.register_forward_pre_hook(once)
    _, after, _ = sample(model, new=3, do_sample=False)
    with torch.no_grad():
        EDITS[edit](plain)
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)
    assert torch.equal(after[0], before[0])
    assert not torch.equal(after[1], before[1])


def test_an_edit_through_a_view_raises():
    def edit(ids, scores):
        model.lm_head.weight.T[0].zero_()
        return scores

    (model, _), _ = twins(llama, precision="bf16")
    with pytest.raises(overbrim.Unsupported, match=r"edited lm_head\.weight"):
        sample(model, logits_processor=[edit])


def test_a_view_that_the_program_holds_is_followed():
    def run(model):
        held = model.lm_head.weight.data

        def edit(ids, scores):
            held.neg_()
            return scores

        return sample(model, new=4, do_sample=False, logits_processor=[edit])[1]

    (model, _), (plain, _) = twins(llama, precision="bf16")
    rounded = overbrim.prepare(copy.deepcopy(plain).bfloat16())[0]
    torch.testing.assert_close(run(model), run(rounded), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("plan", ["host-resident", "host-streamed"])
def test_continuous_batching(plan):
    def run(model):
        settings = hf.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
        sizes = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        rows = [row[at:] for at, row in enumerate(prompts()["input_ids"].tolist())]
        outputs = model.generate_batch(rows, settings, sizes, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    ours, theirs = twins(llama, **PLANS[plan])
    step_both(ours, theirs)
    assert run(ours[0]) == run(theirs[0])
    assert list(map(len, run(theirs[0]))) == [5] * 3


def test_a_kept_manager_lasts_only_while_the_weights_stay():
    (model, _), _ = twins(llama)
    sizes = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    settings = hf.GenerationConfig(max_new_tokens=2, eos_token_id=-1)

    def manager():
        model.generate_batch([[3, 4]], settings, sizes, progress_bar=False, persistent_manager=True)
        return model._cached_continuous_batching_manager

    first = manager()
    assert manager() is first
    room = engine_of(model, "").room
    held = model.lm_head.weight.data  # So the weights cannot come back to the same addresses.
    model.lm_head.weight.data = held.clone()
    room.park()
    room.unpark()
    assert manager() is not first
