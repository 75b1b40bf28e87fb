"""Large models that a program loads and calls without preparing them, against the stock ones."""

import copy
import gc
import json
import os
import weakref
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from diffusers import AutoencoderKL
from torch import nn

import overbrim
from overbrim import lazy
from overbrim.engine.prepared_models import engines
from overbrim.integrations import stock_loaders, unclaimed
from overbrim.integrations.accelerate import Accelerator
from overbrim.integrations.transformers import Trainer
from overbrim.lazy.storage import lazy_storage_of
from overbrim.platform import run_flags
from tests.integrations.test_trainer import arguments, barrier, launched
from tests.support.late import late_transfers
from tests.support.training import adamw, place
from tests.support.training_cases import device

STREAMED = {"weights": "streamed", "chunk_size": "4KiB"}
IDS = torch.arange(24).view(2, 12)
either_plan = pytest.mark.parametrize("flags", [{}, STREAMED], ids=["resident", "streamed"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    shape = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(**shape, num_attention_heads=2)).save_pretrained(folder)
    shape = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
    hf.T5EncoderModel(hf.T5Config(**shape, num_heads=2)).save_pretrained(folder / "t5")
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, layers_per_block=2)
    vae.save_pretrained(folder / "vae")
    return folder


@contextmanager
def under_run(large_bytes=1, **flags):
    """The loaders and flags of ``overbrim run``, where by default every model counts as large."""
    loaders = [*stock_loaders.for_transformers(), *stock_loaders.for_diffusers()]
    run_flags.say_once.cache_clear()
    AcceleratorState._reset_state(reset_partial_state=True)  # Other tests share this process.
    with (
        stock_loaders.replacing(loaders),
        mock.patch.dict(os.environ, {run_flags.FLAGS: json.dumps(flags)}),
        mock.patch.object(unclaimed, "LARGE_BYTES", large_bytes),
        mock.patch.object(unclaimed, "configs", weakref.WeakKeyDictionary()),
        late_transfers(),
    ):
        yield


def llama(folder, **options):
    return hf.LlamaForCausalLM.from_pretrained(folder, **options).to(device())


def engine_for(model):
    return engines[model]() if model in engines else None


def assert_as_stock(program, flags, tolerance=0.0):
    """``program(shares)`` calls ``shares(model)`` wherever that model must be within the budget."""

    def shares(model):
        assert engine_for(model).is_provisional and engine_for(model).world_size == 1

    torch.manual_seed(0)
    stock = program(lambda model: None)
    with under_run(**flags):
        torch.manual_seed(0)
        ours = program(shares)
    torch.testing.assert_close(ours, stock, rtol=0, atol=tolerance, check_device=False)


@pytest.mark.any_device
@either_plan
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_text_encoder_gives_stock_results_in_its_own_dtypes(models, capsys, flags, dtype):
    def program(shares):
        encoder = hf.T5EncoderModel.from_pretrained(models / "t5", dtype=dtype)  # fp16 is mixed.
        encoder.requires_grad_(False).to(device())
        plain = encoder(IDS.to(device()))[0]
        with torch.autocast(device().type, torch.bfloat16):
            rounded = encoder.to(device())(IDS.to(device()))[0]
        shares(encoder)
        return plain, rounded, encoder.state_dict()

    for_training = {"quantize": "nf4", "precision": "bf16", "compile": True, "ignore": ["head"]}
    assert_as_stock(program, flags | for_training)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "overbrim: " in line]
    assert "T5EncoderModel" in line and f" {100 * bool(flags)}% of the weights streamed" in line


@pytest.mark.any_device
@either_plan
def test_a_vae_is_called_by_its_parts_cast_moved_and_backpropagated_through(models, flags):
    def program(shares):
        vae = AutoencoderKL.from_pretrained(models / "vae").requires_grad_(False)
        images, results = torch.randn(2, 3, 8, 8), []
        for dtype in torch.float32, torch.bfloat16, torch.float32:
            vae.to(device(), dtype=dtype)
            latents = vae.encode(images.to(device(), dtype)).latent_dist.mean.requires_grad_()
            vae.decode(latents).sample.square().sum().backward()
            shares(vae)
            results += [latents, latents.grad]
            assert vae.to("cpu").device.type == "cpu"
        return results, vae.encode(images).latent_dist.mean

    with torch.backends.cudnn.flags(enabled=False):
        assert_as_stock(program, flags | {"activations": "recompute"})


def test_edits_and_hooks_outlast_a_cast(models):
    def program(shares):
        model, calls = llama(models).requires_grad_(False), []
        handle = model.lm_head.register_forward_hook(lambda *_: calls.append(1))
        model(IDS.to(device()))
        model.lm_head.weight.mul_(2)
        model.model.norm.weight.data.add_(1)
        model.model.layers[0].mlp.up_proj.load_state_dict({"weight": torch.eye(64)})
        logits = model.double()(IDS.to(device())).logits
        handle.remove()
        sampled = model.generate(IDS.to(device()), max_new_tokens=3, do_sample=False)
        shares(model)
        model.lm_head.load_state_dict({"weight": model.lm_head.weight * 3}, assign=True)
        return logits, sampled, calls, model(IDS.to(device())).logits

    for flags in {}, STREAMED:
        assert_as_stock(program, flags)


@either_plan
def test_a_forward_may_cast_a_part_of_its_own_model(models, flags):
    def program(shares):
        model = llama(models).requires_grad_(False)
        model.model.norm.register_forward_hook(lambda *_: model.lm_head.half().float() and None)
        return [model(IDS.to(device())).logits for _ in range(2)]

    assert_as_stock(program, flags)


def test_moving_and_casting_to_and_fro_keeps_the_history_short(models):
    with under_run():
        model, depths = llama(models, dtype=torch.bfloat16).requires_grad_(False), set()
        for _ in range(3):
            model.float()(IDS.to(device()))
            model.to("cpu", torch.bfloat16).to(device())
            depths.add(lazy_storage_of(model.lm_head.weight).version.recorded.depth)
    assert len(depths) == 1


def train(model, optimizer):
    for _ in range(2):
        model(IDS.to(device()), labels=IDS.to(device())).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.clone() for name, value in model.state_dict().items()}


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def by_accelerator(model, optimizer):
    return Accelerator(cpu=device().type == "cpu").prepare(model, optimizer)


def by_prepare(model, optimizer):
    return overbrim.prepare(model, optimizer, overbrim.Config(precision="fp32"))


@pytest.mark.any_device
@either_plan
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize("claim", [None, by_accelerator, by_prepare])
def test_a_model_that_was_evaluated_first_still_trains(models, flags, adapt, claim):
    def program(shares):
        model = llama(models)
        with torch.inference_mode():
            baseline = model(IDS.to(device())).logits
        shares(model)
        model = adapt(model)
        optimizer = adamw(nn.ParameterList(p for p in model.parameters() if p.requires_grad))
        if claim is not None and run_flags.FLAGS in os.environ:
            claim(model, optimizer)
            assert overbrim.stats(model).plan.optimizers
        return baseline, train(model, optimizer)

    assert_as_stock(program, flags, 1e-5)


def resize(model):
    model.resize_token_embeddings(40, mean_resizing=False)


def widen(model):
    for param in model.parameters():  # As peft's prepare_model_for_kbit_training does.
        param.data = param.data.to(torch.float32)


@either_plan
@pytest.mark.parametrize("rebind", [resize, widen])
def test_weights_may_be_replaced_between_the_evaluation_and_training(models, flags, rebind):
    def program(shares):
        model = llama(models, dtype=torch.bfloat16 if rebind is widen else torch.float32)
        with torch.no_grad():
            model(IDS.to(device()))
            rebind(model)
            logits = model(IDS.to(device())).logits
        optimizer = adamw(model)
        if run_flags.FLAGS in os.environ:
            by_accelerator(model, optimizer)
        return logits, train(model, optimizer)

    assert_as_stock(program, flags, 1e-5)


def test_the_trainer_takes_a_model_that_was_evaluated_first(models, tmp_path):
    def program(shares):
        model = llama(models)
        sampled = model.generate(IDS.to(device()), max_new_tokens=3, do_sample=False)
        shares(model)
        kind = Trainer if run_flags.FLAGS in os.environ else hf.Trainer
        data = [{"input_ids": row, "labels": row} for row in IDS]
        kind(model, arguments(tmp_path, max_steps=2), train_dataset=data).train()
        return sampled, model.state_dict()

    assert_as_stock(program, STREAMED, 1e-5)


@pytest.mark.parametrize("encoder_first", [True, False])
def test_the_trained_model_is_planned_first_in_either_order(models, encoder_first):
    with under_run(1 << 30, device_memory="1200KiB", chunk_size="16KiB"):
        encoder, model = llama(models).requires_grad_(False), llama(models)
        if encoder_first:
            encoder(IDS.to(device()))
        train(*by_accelerator(model, adamw(model)))
        encoder(IDS.to(device()))
        trained, frozen = engine_for(model).migrator.plan, engine_for(encoder).migrator.plan
        assert trained.device_bytes + frozen.device_bytes <= 1200 << 10
        if device().type == "cpu":  # A GPU keeps a part of the budget for activations.
            assert not trained.host_bytes and frozen.host_bytes

        ledger = engine_for(model).tiers.on_device
        del encoder
        assert ledger.claimed_by_others() == 0


def test_the_programs_own_budget_counts_too(models):
    with under_run(1 << 30):
        config = overbrim.Config(device_memory="1MiB", **STREAMED)
        accelerator = Accelerator(cpu=device().type == "cpu", overbrim_config=config)
        (encoder := llama(models).requires_grad_(False))(IDS.to(accelerator.device))
        assert engine_for(encoder).tiers.on_device.stated_bytes == 1 << 20


def test_a_pending_backward_survives_a_later_prepare(models):
    def program(shares):
        encoder, model = llama(models).requires_grad_(False), llama(models)
        embeddings = torch.randn(2, 12, 64).to(device()).requires_grad_()
        logits = encoder(inputs_embeds=embeddings).logits
        if run_flags.FLAGS in os.environ:
            by_prepare(model, adamw(model))
        shares(encoder)
        logits.square().sum().backward()
        return embeddings.grad

    assert_as_stock(program, STREAMED, 1e-5)


@pytest.mark.parametrize("flags", [{}, STREAMED | {"activations": "recompute"}])
@pytest.mark.parametrize("release", [by_prepare, lambda model, optimizer: optimizer.step()])
def test_a_backward_after_its_model_was_released_is_refused(models, flags, release):
    with under_run(**flags):
        with torch.no_grad():
            (model := llama(models))(IDS.to(device()))
        whole = model(IDS.to(device())).logits
        of_a_part = model.model.embed_tokens(IDS.to(device()))
        release(model, adamw(model))
        for output in whole, of_a_part:
            with pytest.raises(overbrim.Unsupported, match="between its forward and this backward"):
                output.sum().backward()


@pytest.mark.any_device
@either_plan
@pytest.mark.parametrize(
    "view_of", [lambda head: head.weight.data, lambda head: head.state_dict()["weight"]]
)
def test_a_held_view_of_a_weight_outlasts_another_models_prepare(models, flags, view_of):
    def program(shares):
        encoder, results = llama(models).requires_grad_(False), []
        encoder(IDS.to(device()))
        view = view_of(encoder.lm_head)
        for is_held in True, False:
            if run_flags.FLAGS in os.environ:
                by_prepare(model := llama(models), adamw(model))
                assert (encoder in engines) == is_held
            if is_held:
                view.mul_(2)
                del view
            results.append(encoder(IDS.to(device())).logits)
        return results

    assert_as_stock(program, flags)


@pytest.mark.parametrize(
    "view_of", [lambda head: head.weight.data, lambda head: head.state_dict()["weight"]]
)
def test_a_view_from_before_the_first_call_follows_and_one_across_a_step_raises(models, view_of):
    def program(shares):
        view = view_of((encoder := llama(models).requires_grad_(False)).lm_head)
        encoder(IDS.to(device()))
        view.mul_(2)
        return encoder(IDS.to(device())).logits

    assert_as_stock(program, {})
    with under_run():
        with torch.no_grad():
            (model := llama(models))(IDS.to(device()))
        view, optimizer = view_of(model.lm_head), adamw(model)
        with pytest.raises(overbrim.Unsupported, match="stop following"):
            optimizer.step()
        del view
        optimizer.step()


def test_a_method_that_the_program_wrapped_lets_go_of_the_released_engine(models):
    def program(shares):
        with torch.no_grad():
            (model := llama(models))(IDS.to(device()))
        layer, optimizer = model.model.layers[0], adamw(model)
        forward, generate = layer.forward, model.generate
        layer.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 2
        if run_flags.FLAGS in os.environ:
            released = engines[model]
            by_prepare(model, optimizer)
            assert released() is None
        return train(model, optimizer), generate(IDS.to(device()), max_new_tokens=2)

    assert_as_stock(program, STREAMED | {"activations": "recompute"}, 1e-5)


def test_a_part_that_outlives_its_model_keeps_to_the_budget(models):
    def program(shares):
        part = llama(models).requires_grad_(False).model
        first = part(IDS.to(device()))[0]
        gc.collect()
        second = part.double()(IDS.to(device()))[0]
        shares(part)
        return first, second

    assert_as_stock(program, STREAMED)


@either_plan
def test_copies_and_replacements_of_its_parameters_are_ordinary(models, flags):
    def program(shares):
        (model := llama(models).requires_grad_(False))(IDS.to(device()))
        assert {type(param) for param in copy.deepcopy(model).parameters()} == {nn.Parameter}
        model.lm_head.weight = type(model.lm_head.weight)(torch.eye(32, 64, device=device()))
        return model(IDS.to(device())).logits

    assert_as_stock(program, flags)


def _validate_on_the_first_rank(folder):
    def program(shares):
        model, results = llama(folder), []
        optimizer, encoder = adamw(model), llama(folder).requires_grad_(False)
        if run_flags.FLAGS in os.environ:
            if place()[0] == 0:
                with torch.no_grad():
                    model(IDS.to(device()))
            by_accelerator(model, optimizer)
        for _ in range(2):
            results.append(train(model, optimizer))
            if place()[0] == 0:
                results.append(encoder(IDS.to(device())).logits)
                shares(encoder)
            barrier()
        return results

    # The budget is so small that the encoder makes the trained model move, on one rank only.
    assert_as_stock(
        program, {"device_memory": "900KiB", "chunk_size": "16KiB", "timeout": 60}, 1e-5
    )


def test_one_of_two_ranks_may_call_it_alone(ranks, models):
    ranks(2).run(launched, _validate_on_the_first_rank, models)


def test_small_models_and_those_that_get_gradients_are_loaded_whole(models, capsys):
    with under_run(1 << 30, **STREAMED):
        (small := llama(models).requires_grad_(False))(IDS.to(device()))
    with under_run(**STREAMED):
        (trainable := llama(models))(IDS.to(device()))
    for model in small, trainable:
        assert {type(param) for param in model.parameters()} == {nn.Parameter}
        assert engine_for(model) is None
    said = capsys.readouterr().err
    assert (said.count("loaded whole"), said.count("requires_grad_(False)")) == (2, 1)


def test_a_quantized_model_keeps_its_codes_for_the_adapters_that_follow(models):
    def load():
        config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return llama(models, quantization_config=config)

    results = []
    for evaluates in False, True:
        with under_run():
            model = load()
            if evaluates:
                model.generate(IDS.to(device()), max_new_tokens=2)
                assert any(chunk.quantized for chunk in engine_for(model).chunks)
            torch.manual_seed(0)
            model = with_lora(model)
            weights = train(*by_accelerator(model, adamw(model)))
            assert any(chunk.quantized for chunk in engine_for(model).chunks)
            results.append({name: lazy.compute(value) for name, value in weights.items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.any_device
@either_plan
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_quantized_model_that_was_called_can_merge_its_adapters(models, flags, safe_merge):
    adapter = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    results = []
    for called in "never", "before the adapters", "with the adapters":
        with under_run(**flags), torch.no_grad():
            model = llama(models, quantization_config={"load_in_4bit": True})
            if called == "before the adapters":
                model(IDS.to(device()))
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(**adapter))
            if called != "never":
                unmerged = model(IDS.to(device())).logits
            model = model.merge_and_unload(safe_merge=safe_merge)
            results.append(model(IDS.to(device())).logits)
            assert sum(slot.chunk.quantized for slot in engine_for(model).all_slots()) == 12
    torch.testing.assert_close(results, [unmerged] * 3)


@pytest.mark.gpu
def test_the_peak_keeps_to_the_budget_and_a_model_on_the_cpu_stays_there(tmp_path):
    shape = {"vocab_size": 32, "hidden_size": 1024, "intermediate_size": 2048}
    config = hf.LlamaConfig(**shape, num_hidden_layers=16, num_attention_heads=8)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)  # 640 MiB
    with torch.no_grad():
        stock = llama(tmp_path)(IDS.cuda()).logits
    with under_run(1 << 30, device_memory="256MiB"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        encoder = llama(tmp_path).requires_grad_(False)
        torch.testing.assert_close(encoder(IDS.cuda()).logits, stock)
        assert torch.cuda.max_memory_allocated() - before <= 256 << 20
        assert encoder.to("cpu")(IDS).logits.is_cpu and engine_for(encoder) is None
        assert torch.cuda.memory_allocated() - before < 1 << 20
