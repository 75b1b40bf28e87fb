"""Every method of peft, on a lazy model: what is written and resumed, against stock runs."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import overbrim
from overbrim.integrations.transformers import checkpoints
from tests.integrations.test_trainer import assert_same, seeded, trainer_for
from tests.support.training import STREAMED, prepare
from tests.support.training_cases import device

TARGETS = {"target_modules": ["q_proj"]}
PROMPT = {"num_virtual_tokens": 2}
# Where a method's defaults do not suit so small a model.
SETTINGS = {
    "ADALORA": TARGETS | {"total_step": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "C3A": TARGETS | {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 4]},
    "FOURIERFT": TARGETS | {"n_frequency": 8},
    "MISS": TARGETS | {"r": 2},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "PSOFT": TARGETS | {"r": 2},
    "ROAD": TARGETS | {"group_size": 4},
    "SHIRA": TARGETS | {"r": 2},
    "VBLORA": TARGETS | {"vector_length": 4, "num_vectors": 4},
    "WAVEFT": TARGETS | {"n_frequency": 8},
    "IA3": TARGETS | {"feedforward_modules": []},
    "LN_TUNING": {},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 4},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "TRAINABLE_TOKENS": {"token_indices": [5, 6]},
}
LORA = {
    "pissa": {"init_lora_weights": "pissa"},
    "pissa_niter_2": {"init_lora_weights": "pissa_niter_2"},
    "olora": {"init_lora_weights": "olora"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "dora": {"use_dora": True},
    "tied tokens": {"trainable_token_indices": [5, 6]},
    "embeddings": {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]},
}


def settings_for(name):
    if name in LORA:
        return peft.LoraConfig(r=2, task_type="CAUSAL_LM", **TARGETS | LORA[name])
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](
        task_type="CAUSAL_LM", **SETTINGS.get(name, TARGETS)
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft") / "base"
    (model := seeded(num_hidden_layers=1, tie_word_embeddings=True)).save_pretrained(folder)
    expert = peft.LoraConfig(r=2, init_lora_weights=False, **TARGETS)
    peft.get_peft_model(model, expert).save_pretrained(folder.with_name("expert"))
    return folder


def adapted(base, name, ours):
    model = (overbrim if ours else hf.LlamaForCausalLM).from_pretrained(base)
    torch.manual_seed(0)
    if name != "XLORA":
        return peft.get_peft_model(model, settings_for(name))
    model.config.use_cache = False
    experts = dict.fromkeys("01", str(base.with_name("expert")))
    mixture = peft.XLoraConfig(
        task_type="CAUSAL_LM", hidden_size=16, adapters=experts, xlora_size=4
    )
    return peft.get_peft_model(model, mixture)


def step(model, optimizer, name):
    tokens = torch.arange(3, 15, device=device()).view(2, 6)
    tasks = {"task_ids": tokens[:, 0] * 0} if name in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    torch.manual_seed(1)
    model(input_ids=tokens, labels=tokens, **tasks).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def written(folder):
    weights = {str(p.relative_to(folder)): load_file(p) for p in folder.rglob("*.safetensors")}
    return weights, {
        str(p.relative_to(folder)): json.loads(p.read_text()) for p in folder.rglob("*.json")
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*(kind.value for kind in peft.PeftType), *LORA])
def test_an_export_is_what_peft_would_write_and_loads_back(base, tmp_path, name):
    for ours in (False, True):
        model = adapted(base, name, ours).train()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
        prepare(model, optimizer, **STREAMED) if ours else model.to(device())
        step(model, optimizer, name)
        overbrim.export(tmp_path / "ours", model) if ours else model.save_pretrained(
            tmp_path / "stock"
        )
    weights, settings = written(tmp_path / "stock")
    assert_same(written(tmp_path / "ours")[0], weights)
    assert written(tmp_path / "ours")[1] == settings

    # These two save what their parameters compute, which peft cannot load into trained ones.
    if name not in ("P_TUNING", "CPT"):
        step(model, optimizer, name)
        checkpoints.restore(tmp_path / "ours", model, None)
        overbrim.export(tmp_path / "again", model)
        assert_same(written(tmp_path / "again")[0], weights)


@pytest.mark.parametrize("name", ["PREFIX_TUNING", "tied tokens"])
def test_the_trainer_resumes_as_the_stock_one(base, tmp_path, name):
    ends = {}
    for ours in (False, True):
        home = tmp_path / str(ours)
        for start in (None, str(home / "checkpoint-1")):
            options = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0}
            trainer_for(ours, adapted(base, name, ours), home, **options).train(start)
        ends[ours] = load_file(home / "checkpoint-2/adapter_model.safetensors")
    assert_same(ends[True], ends[False])


def test_a_merged_model_exports_as_the_stock_one_saves(base, tmp_path):
    for ours in (False, True):
        wrapper = adapted(base, "LORA", ours)
        trainer_for(ours, wrapper, tmp_path, max_steps=2, save_strategy="no").train()
        merged = wrapper.merge_and_unload()
        overbrim.export(tmp_path / "ours", merged) if ours else merged.save_pretrained(tmp_path)
    assert_same(*(load_file(home / "model.safetensors") for home in (tmp_path / "ours", tmp_path)))
    with pytest.raises(overbrim.InvalidInput, match="merge_and_unload"):
        overbrim.export(tmp_path / "wrapper", wrapper)


def test_a_checkpoint_of_another_adapter_is_refused(base, tmp_path):
    def trainer(**options):
        model = peft.get_peft_model(overbrim.from_pretrained(base), peft.LoraConfig(**options))
        return trainer_for(True, model, tmp_path, max_steps=1)

    trainer(r=2, target_modules=["q_proj", "k_proj"]).train()
    for rank, targets in [(4, "q k"), (2, "q"), (2, "q k v")]:
        with pytest.raises(overbrim.CheckpointError, match="Build the adapter as it was"):
            trainer(r=rank, target_modules=[f"{x}_proj" for x in targets.split()]).train(True)
