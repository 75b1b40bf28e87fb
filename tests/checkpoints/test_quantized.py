"""Saving, resuming and exporting adapters on quantized weights."""

import peft
import pytest
import torch
import transformers as hf

import overbrim
from tests.support.models import language_loss, tokens
from tests.support.quantized import BASES, MATRICES, cases, round_matrices, wide_llama, with_lora
from tests.support.training import PLANS, STREAMED, adamw, on_ranks, place, prepare
from tests.support.training_cases import device


def build(name="odd", kind="nf4", seed=0, **options):
    torch.manual_seed(seed)
    model = cases(name, kind)[0].build()
    return prepare(model, adamw(model), quantize=kind, **options)


def run_steps(model, optimizer, steps):
    """Two batches a step, split among however many ranks there are."""
    rank, count = place()
    for step in steps:
        for batch in range(rank, 2, count):
            generator = torch.Generator().manual_seed(2 * step + batch)
            (language_loss(model, generator, step, batch) * count / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: x.clone() for name, x in model.state_dict().items() if "lora_" in name}


def first_half(folder, options):
    model, optimizer = build(**options)
    run_steps(model, optimizer, range(2))
    overbrim.save(folder, model, optimizer)


def second_half(folder, options):
    model, optimizer = build(**options)
    overbrim.load(folder, model, optimizer)
    return run_steps(model, optimizer, range(2, 4))


@pytest.mark.parametrize(
    ("counts", "plans"),
    [
        ((1, 2), ("device-resident", "host-streamed")),
        ((2, 1), ("device-streamed", "host-resident")),
    ],
)
def test_resume_on_another_number_of_ranks(ranks, tmp_path, counts, plans):
    on_ranks(ranks, counts[0], first_half, tmp_path, PLANS[plans[0]])
    resumed = on_ranks(ranks, counts[1], second_half, tmp_path, PLANS[plans[1]])
    torch.manual_seed(0)
    plain = cases("odd", "nf4")[1].build().to(device())
    wanted = run_steps(plain, adamw(plain), range(4))
    torch.testing.assert_close(resumed, [wanted] * counts[1], rtol=1e-5, atol=1e-5)


def test_a_checkpoint_holds_no_quantized_weight(tmp_path):
    model, _ = build("wide")
    overbrim.save(tmp_path, model)
    others = sum(p.numel() for name, p in model.named_parameters() if not MATRICES.search(name))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 5 * others + 9000


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ({}, {"seed": 1}, "another base.*had other values"),
        ({}, {"kind": "int8"}, "another format.*was nf4, but is int8"),
        ({}, {"kind": None}, "was nf4, but is unquantized"),
        ({"kind": None}, {}, "was unquantized, but is nf4"),
    ],
)
def test_another_base_or_format_is_noticed(tmp_path, saved, loaded, message):
    overbrim.save(tmp_path, *build(**saved))
    with pytest.raises(overbrim.CheckpointError, match=message):
        overbrim.load(tmp_path, *build(**loaded))


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens(torch.Generator().manual_seed(9))).logits.cpu()


def export_both(folder, name, options):
    model, optimizer = build(name, **options)
    run_steps(model, optimizer, range(1))
    overbrim.export(folder / "adapter", model)
    overbrim.export(folder / "merged", model, merge=True)
    return logits_of(model)


@pytest.mark.parametrize(("count", "name"), [(2, "odd"), (1, "gpt2"), (1, "mixtral")])
def test_exports_load_in_stock_peft_and_transformers(ranks, tmp_path, count, name):
    wanted = on_ranks(ranks, count, export_both, tmp_path, name, STREAMED)[0]
    torch.manual_seed(0)
    base = round_matrices(BASES[name](), "nf4")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (adapted, merged):
        torch.testing.assert_close(logits_of(model.to(device())), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.any_device
@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_merging_follows_peft_and_leaves_the_model_as_it_was(tmp_path, options):
    model = with_lora(wide_llama(), **options)
    model, optimizer = prepare(model, adamw(model), quantize="int8")
    run_steps(model, optimizer, range(1))
    wanted = logits_of(model)
    overbrim.export(tmp_path, model, merge=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device())
    torch.testing.assert_close(logits_of(merged), wanted, rtol=1e-5, atol=1e-5)
    assert torch.equal(logits_of(model), wanted)


def test_a_half_precision_base_is_merged_in_its_own_dtype(tmp_path):
    model = with_lora(wide_llama().bfloat16())
    prepare(model, adamw(model), quantize="nf4")
    overbrim.export(tmp_path, model, merge=True)
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device())
    assert merged.dtype == torch.bfloat16
    torch.testing.assert_close(logits_of(merged.float()), logits_of(model), rtol=0, atol=0.01)


def test_merging_without_adapters_is_an_error(tmp_path):
    model, _ = prepare(wide_llama())
    with pytest.raises(overbrim.InvalidInput, match="merge=True"):
        overbrim.export(tmp_path, model, merge=True)
