"""A bf16 run sees what the stock bf16 model sees."""

import contextlib
import copy

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import overbrim
from overbrim.ops.experts.layers import route_experts
from tests.support.architectures import small_model
from tests.support.training import STREAMED, adamw, prepare, working_dtypes

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="compares bits with the CPU's")
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4}
EXPERTS = {"moe_intermediate_size": 16, "moe_num_experts": 8, "moe_k": 2}
TOKENS = torch.arange(16)[None]


@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("ernie4_5_moe", EXPERTS), ("mamba", {}), ("mixtral", {})]
)
def test_through_load_train_save_and_export(kind, sizes, activations, tmp_path):
    torch.manual_seed(0)
    source = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SMALL, **sizes))
    for name, param in source.named_parameters():
        if "e_score" in name:
            param.data = 5 + 0.005 * torch.randn_like(param)
    source.save_pretrained(tmp_path / "source")
    stock = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.bfloat16)
    route_experts(stock)  # Routed matmuls round in other places, and bits are compared below.
    model = overbrim.from_pretrained(tmp_path / "source", dtype=torch.bfloat16)
    _, optimizer = prepare(
        model, adamw(model), precision="bf16", activations=activations, **STREAMED
    )
    for each in (stock, model):
        each.train()(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert ours.dtype == theirs.dtype
        assert theirs.grad is None or torch.equal(ours.grad, theirs.grad)
    optimizer.step()
    overbrim.save(tmp_path / "saved", model, optimizer)
    overbrim.load(tmp_path / "saved", model, optimizer)
    overbrim.export(tmp_path / "tuned", model)
    masters, exported = model.state_dict(), load_file(tmp_path / "tuned/model.safetensors")
    wide = [masters[n] for n, p in stock.named_parameters() if p.dtype == torch.float32]
    assert bool(wide) == (kind == "ernie4_5_moe")
    for master in wide:
        assert any(t.dtype == master.dtype and torch.equal(t, master) for t in exported.values())


def declaring_architectures():
    """Yield the causal architectures that declare fp32 modules."""
    for kind, name in hf.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        with contextlib.suppress(ImportError, AttributeError):
            cls = getattr(hf, name)
            if cls._keep_in_fp32_modules or cls._keep_in_fp32_modules_strict:
                yield kind, cls


def test_every_architecture_that_declares_fp32_modules():
    checked, kept = [], 0
    for kind, _ in declaring_architectures():
        for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            if (model := small_model(kind)) is None:
                continue
            declared = hf.core_model_loading.build_glob_alternation(
                [*model._get_dtype_plan(dtype), "^$"]
            )[0]
            prepare(model.requires_grad_(), precision=precision)
            found = working_dtypes(model)
            wide = [found[name] for name in found if declared.search(name)]
            assert set(wide) <= {torch.float32}, kind
            assert {found[name] for name in found if not declared.search(name)} == {dtype}, kind
            checked.append(kind)
            kept += len(wide)
    print(len(set(checked)), "of", len(list(declaring_architectures())), "architectures")
    assert len(set(checked)) >= 20 and kept > 20


def test_the_names_of_pefts_wrappers_match_no_pattern():
    model = small_model("llama").bfloat16().float()
    model._keep_in_fp32_modules_strict = ["base", "lm_head"]  # As HYV4 has them.
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    prepare(model, precision="bf16")
    wide = [name for name, dtype in working_dtypes(model).items() if dtype == torch.float32]
    assert wide == ["base_model.model.lm_head.weight"]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return (x * self.gain).to(self.gain.dtype)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.scale = Norm(), nn.Linear(8, 8), nn.Parameter(torch.rand(8))

    def forward(self, x, timesteps):
        stream = x.float() + timesteps.sin()[:, None]
        return stream + self.scale * self.layer(self.norm(stream))


def test_fp32_that_is_passed_on_purpose_is_not_rounded():
    model, inputs = Residual(), (torch.rand(2, 8).bfloat16(), torch.tensor([999.0, 997.0]))
    stock = copy.deepcopy(model).bfloat16()
    prepare(model, precision="bf16", **STREAMED)
    stock.load_state_dict(model.state_dict())
    assert torch.equal(model(*inputs), stock(*inputs))


def test_an_operation_that_refuses_fp32_gets_a_cast():
    class Functional(Norm):
        def forward(self, x):
            return nn.functional.layer_norm(x, [8], self.gain) @ self.gain

    model, x = Functional(), torch.rand(2, 8)
    stock = copy.deepcopy(model).bfloat16()
    prepare(model, precision="bf16", **STREAMED)
    assert torch.equal(model(x), stock(x.bfloat16()))


def test_an_fp32_part_of_a_bf16_model_stays_so():
    model = nn.Sequential(nn.Linear(8, 8).bfloat16(), nn.Linear(8, 2))
    before = model[1].weight.detach().clone()
    prepare(model, precision="bf16")
    assert torch.equal(model[1].weight, before) and model(torch.ones(8)).dtype == torch.float32
