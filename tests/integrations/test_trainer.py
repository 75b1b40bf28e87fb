"""Overbrim's Trainer against the stock one."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file

import overbrim
from overbrim.engine.preparation.api import engine_of
from overbrim.integrations.transformers import Trainer, TrainerMixin
from tests.support.models import VOCAB, gpt2, llama
from tests.support.training import STREAMED, no_whole_copies, on_ranks, place, working_dtypes

CONFIG = overbrim.Config(**STREAMED, chunk_size=2048, timeout=60)
any_device = pytest.mark.any_device


def records(count, seed=0):
    rows = torch.randint(3, VOCAB, (count, 8), generator=torch.Generator().manual_seed(seed))
    # Unequal numbers of labels, so that the weighting of micro-batches and ranks matters.
    hidden = torch.arange(8) < torch.arange(count)[:, None] % 4
    pairs = zip(rows, rows.masked_fill(hidden, -100), strict=True)
    return [{"input_ids": ids, "labels": labels} for ids, labels in pairs]


def arguments(folder, kind=hf.TrainingArguments, **changes):
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "warmup_steps": 1,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_steps": 3,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def trainer_for(ours, model, folder, *, given=None, **changes):
    kind, own = (Trainer, {"overbrim_config": CONFIG}) if ours else (hf.Trainer, {})
    data = {"train_dataset": records(20), "eval_dataset": records(6, seed=1)}
    return kind(model, arguments(folder, **changes), **data | own | (given or {}))


def seeded(build=llama, **options):
    torch.manual_seed(0)
    return build(**options)


def weights(trainer):
    return {name: value.cpu().clone() for name, value in trainer.model.state_dict().items()}


def assert_same(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)


def logged(trainer, *keys):
    history = trainer.state.log_history
    return {key: [entry[key] for entry in history if key in entry] for key in keys}


def launched(function, *args):
    """Accelerate learns of the ranks from a launcher's variables."""
    rank, size = place()
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables = {name: str(value) for name, value in names.items()} | {"OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables if size > 1 else {}):
        return function(*args)


def barrier():
    if dist.is_initialized():
        dist.barrier()


def _train_save_resume(folder):
    def model():
        return seeded(gpt2, resid_pdrop=0.1)  # With tied weights, and dropout to test the RNG.

    options = {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}
    stock = trainer_for(False, model(), folder / "stock", **options)
    stock.train()
    ours = trainer_for(True, model(), folder / "ours", **options)
    with no_whole_copies():
        ours.train()
    assert_same(weights(ours), weights(stock))
    keys = "loss", "grad_norm", "learning_rate", "eval_loss"
    assert_same(logged(ours, *keys), logged(stock, *keys))
    assert min(logged(stock, "grad_norm")["grad_norm"]) > 0.5

    barrier()
    exported = hf.GPT2LMHeadModel.from_pretrained(folder / "ours/checkpoint-6").state_dict()
    assert_same(exported, weights(stock))
    for source in ("ours", "stock"):
        resumed = trainer_for(True, model(), folder / "resumed", save_strategy="no")
        with no_whole_copies():
            resumed.train(str(folder / source / "checkpoint-3"))
        assert_same(weights(resumed), weights(stock))


@pytest.mark.parametrize("count", [pytest.param(1, marks=any_device), 2])
def test_training_and_resuming_match_the_stock_trainer(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _train_save_resume, tmp_path)


def _best_model(folder, only_model):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "load_best_model_at_end": True,
        "save_only_model": only_model,
        "save_total_limit": 1,
    }
    ends = {}
    for ours in (False, True):
        scores = iter([1.0, 3.0, 2.0])
        given = {"compute_metrics": lambda _, scores=scores: {"score": next(scores)}}
        home = folder / str(ours)
        trainer = trainer_for(
            ours, seeded(), home, given=given, metric_for_best_model="score", **options
        )
        with no_whole_copies():
            trainer.train()
        ends[ours] = weights(trainer)
    barrier()
    assert_same(ends[True], ends[False])
    assert_same(ends[True], load_file(home / "checkpoint-4/model.safetensors"))
    assert [path.name for path in home.iterdir()] == ["checkpoint-4"]


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_the_best_model_is_loaded_at_the_end(ranks, tmp_path, count, only_model):
    on_ranks(ranks, count, launched, _best_model, tmp_path, only_model)


def _lora(folder):
    import peft

    def model(load):
        base = load(folder / "base")
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(base, settings)

    stock = trainer_for(False, model(hf.LlamaForCausalLM.from_pretrained), folder / "stock")
    stock.train()
    for start in (None, str(folder / "ours/checkpoint-3")):
        ours = trainer_for(True, model(overbrim.from_pretrained), folder / "ours")
        ours.train(start)
        assert_same(weights(ours), weights(stock))
        barrier()
    saved = [
        {p.name for p in (folder / f"{run}/checkpoint-6").iterdir()} for run in ("stock", "ours")
    ]
    assert saved[0] - {"README.md"} == saved[1]  # So the frozen model is not among them.


@pytest.mark.parametrize("count", [1, 2])
def test_lora_on_a_lazy_model(ranks, tmp_path, count):
    seeded().save_pretrained(tmp_path / "base")
    on_ranks(ranks, count, launched, _lora, tmp_path)


def _sft(folder):
    import datasets
    import tokenizers
    import trl

    class Ours(TrainerMixin, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    ids = [row["input_ids"][: 5 + i % 4].tolist() for i, row in enumerate(records(20))]
    given = {"train_dataset": datasets.Dataset.from_dict({"input_ids": ids})}

    def train(kind, name, start=None, **own):
        settings = arguments(folder / name, trl.SFTConfig, bf16=False)
        trainer = kind(seeded(), settings, processing_class=tokenizer, **given, **own)
        trainer.train(start)
        barrier()
        return weights(trainer)

    stock = train(trl.SFTTrainer, "stock")
    assert_same(train(Ours, "ours", overbrim_config=CONFIG), stock)
    start = str(folder / "ours/checkpoint-3")
    assert_same(train(Ours, "resumed", start, overbrim_config=CONFIG), stock)
    assert hf.AutoTokenizer.from_pretrained(start).eos_token == "w2"


@pytest.mark.parametrize("count", [1, 2])
def test_the_mixin_on_trl(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _sft, tmp_path)


@any_device
def test_a_lazy_model_is_never_moved_or_copied_whole(tmp_path):
    seeded(num_hidden_layers=8).save_pretrained(tmp_path / "base")
    stock = trainer_for(
        False, hf.LlamaForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "a"
    )
    before = stock.evaluate()["eval_loss"]
    stock.train()

    model = overbrim.from_pretrained(tmp_path / "base")
    with no_whole_copies(), mock.patch.object(type(model), "to", side_effect=AssertionError):
        ours = trainer_for(True, model, tmp_path / "b")
        assert all(map(overbrim.lazy.is_lazy, model.parameters()))
        assert ours.evaluate()["eval_loss"] == pytest.approx(before, abs=1e-5)
        ours.train()
        ours.save_model()
    assert_same(load_file(tmp_path / "b/model.safetensors"), weights(stock))


def test_training_again_with_the_same_or_a_new_trainer(tmp_path):
    ends = {}
    for ours in (False, True):
        model, options = seeded(), {"max_steps": 2, "save_strategy": "no"}
        first = trainer_for(ours, model, tmp_path, **options)
        first.train()
        first.train()  # keeps the moments
        second = trainer_for(ours, model, tmp_path, learning_rate=3e-3, **options)
        second.train()  # starts them anew
        ends[ours] = weights(second), torch.tensor(second.predict(records(3)).predictions)
    assert_same(ends[True], ends[False])


def _own_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}


@pytest.mark.parametrize(
    ("setup", "changes"),
    [
        (_own_optimizer, {"max_grad_norm": 0}),
        (
            lambda model: (None, {"model_init": lambda: llama()}),
            {"optim": "adagrad", "learning_rate": 1e-4},
        ),
        (lambda model: (model, {}), {"neftune_noise_alpha": 5, "label_smoothing_factor": 0.1}),
        (lambda model: (model, {}), {"torch_compile_backend": "eager"}),
    ],
    ids=["own optimizer", "model_init", "neftune", "compile"],
)
def test_other_options(tmp_path, setup, changes):
    ends = {}
    for ours in (False, True):
        model, given = setup(seeded(num_hidden_layers=1))
        trainer = trainer_for(
            ours, model, tmp_path, given=given, max_steps=3, save_strategy="no", **changes
        )
        trainer.train()
        ends[ours] = weights(trainer)
    assert_same(ends[True], ends[False])


@any_device
@pytest.mark.parametrize(
    ("dtype", "flags", "working"),
    [
        (torch.float32, {}, torch.float32),
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.float32, {"bf16": True}, torch.bfloat16),
        (torch.float32, {"fp16": True}, torch.float16),
    ],
)
def test_precision_follows_the_arguments_or_the_model(tmp_path, dtype, flags, working):
    exact = trainer_for(False, seeded(), tmp_path, save_strategy="no")
    exact.train()
    ours = trainer_for(True, seeded().to(dtype), tmp_path, **flags)
    ours.train()
    assert set(working_dtypes(ours.model).values()) == {working}
    assert ours.model.dtype == dtype
    keys = "loss", "grad_norm", "learning_rate"
    torch.testing.assert_close(logged(ours, *keys), logged(exact, *keys), rtol=0.03, atol=0)

    resumed = trainer_for(True, seeded().to(dtype), tmp_path, save_strategy="no", **flags)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_same(weights(resumed), weights(ours))


@any_device
def test_a_loss_written_for_autocast_still_works(tmp_path):
    seen = []

    def weighted(outputs, labels, num_items_in_batch):
        seen.append(outputs.logits.dtype)
        weight = torch.ones(VOCAB, device=labels.device)
        return torch.nn.functional.cross_entropy(outputs.logits.mT, labels, weight)

    given = {"compute_loss_func": weighted}
    trainer_for(True, seeded(), tmp_path, given=given, max_steps=1, bf16=True).train()
    assert seen == [torch.float32] * 2


def test_an_fp16_overflow_holds_the_schedule_and_the_scale_is_resumed(tmp_path):
    import peft

    def trainer(steps):
        model = peft.get_peft_model(seeded(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
        given = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.float().sum()}
        return trainer_for(True, model, tmp_path, given=given, fp16=True, max_steps=steps)

    with pytest.warns(RuntimeWarning, match="skips this step"):
        (first := trainer(3)).train()
    assert first.lr_scheduler.last_epoch == 0
    (second := trainer(4)).train(str(tmp_path / "checkpoint-3"))
    assert engine_of(second.model, "").loss_scale_state()["value"] == 2.0**16 / 2**4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("parallelism_config", object()),
        ("bf16_full_eval", True),
        ("auto_find_batch_size", True),
        ("save_on_each_node", True),
        ("optim", "lomo"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(tmp_path, name, value):
    settings = arguments(tmp_path)
    setattr(settings, name, value)  # The constructor would want the package behind it.
    with pytest.raises(overbrim.Unsupported, match=f"does not support {name}"):
        Trainer(llama(), settings)


def test_bad_input_is_explained(tmp_path):
    with pytest.raises(overbrim.InvalidInput, match="bf16=True contradicts"):
        Trainer(
            llama(),
            arguments(tmp_path, bf16=True),
            overbrim_config=overbrim.Config(precision="fp32"),
        )
    with pytest.raises(overbrim.InvalidInput, match=r"must be an overbrim\.Config"):
        Trainer(llama(), arguments(tmp_path), overbrim_config={"state": "host"})
    with pytest.raises(overbrim.InvalidInput, match=r"has no config\.json"):
        Trainer(str(tmp_path), arguments(tmp_path))
    with pytest.raises(overbrim.CheckpointError, match="no checkpoint"):
        trainer_for(True, llama(), tmp_path).train(str(tmp_path / "checkpoint-9"))

    model = llama()
    trainer_for(True, model, tmp_path, given={"train_dataset": None}).evaluate()
    with pytest.raises(overbrim.Unsupported, match="prepared frozen"):
        trainer_for(True, model, tmp_path).train()
    with pytest.raises(overbrim.InvalidInput, match="another Config"):
        trainer_for(True, model, tmp_path, given={"overbrim_config": overbrim.Config()}).evaluate()
    with pytest.raises(overbrim.InvalidInput, match="not in bf16"):
        trainer_for(True, model, tmp_path, bf16=True).evaluate()


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    options = {"max_steps": 1, "save_only_model": True}
    trainer_for(True, llama(), tmp_path, **options).train()
    with pytest.raises(overbrim.OverbrimError, match=r"model\.layers\.2"):
        trainer_for(True, llama(num_hidden_layers=3), tmp_path, **options).train(True)


def _unaware_of_the_ranks(folder):
    with pytest.raises(overbrim.InvalidInput, match="2 ranks are running"):
        Trainer(llama(), arguments(folder))


def test_ranks_that_the_trainer_does_not_see_are_refused(ranks, tmp_path):
    ranks(2).run(_unaware_of_the_ranks, tmp_path)


@pytest.mark.parametrize(("ours", "only_model"), [(True, True), (True, False), (False, False)])
def test_a_checkpoint_written_over_an_earlier_runs_is_the_new_one(tmp_path, ours, only_model):
    earlier = trainer_for(only_model or not ours, seeded(), tmp_path, max_steps=1, warmup_steps=0)
    earlier.train()
    options = {"max_steps": 1, "warmup_steps": 0, "learning_rate": 0.1}
    later = trainer_for(ours, seeded(), tmp_path, save_only_model=only_model, **options)
    later.train()
    folder = tmp_path / "checkpoint-1"
    assert (folder / "optimizer.pt").exists() == (not ours)
    assert (folder / "scheduler.pt").exists() == (not only_model)
    resumed = trainer_for(True, seeded(), tmp_path, **options)
    resumed._load_from_checkpoint(str(folder))
    assert_same(weights(resumed), weights(later))


def test_weights_that_a_checkpoint_leaves_out_keep_their_values(tmp_path):
    def trainer(ours):
        model = seeded()
        model.model.embed_tokens.requires_grad_(False)
        model._keys_to_ignore_on_save = {"model.embed_tokens.weight"}
        return trainer_for(ours, model, tmp_path / str(ours), max_steps=4, save_only_model=True)

    ends = {}
    for ours in (False, True):
        trainer(ours).train()
        (resumed := trainer(ours)).train(str(tmp_path / f"{ours}/checkpoint-3"))
        ends[ours] = weights(resumed)
    assert_same(ends[True], ends[False])


def test_a_just_in_time_checkpoint_resumes_as_the_stock_one(tmp_path, request):
    before = signal.getsignal(signal.SIGTERM)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))

    class Preempt(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            [jit] = [each for each in first.callback_handler.callbacks if "JIT" in str(type(each))]
            jit.jit_manager.is_checkpoint_requested = state.global_step == 2

    ends = {}
    for ours in (False, True):
        home, options = tmp_path / str(ours), {"max_steps": 4, "save_steps": 100}
        first = trainer_for(ours, seeded(), home, enable_jit_checkpoint=True, **options)
        first.add_callback(Preempt)
        first.train()
        (resumed := trainer_for(ours, seeded(), home, **options)).train(str(home / "checkpoint-2"))
        ends[ours] = weights(first), weights(resumed)
    assert_same(ends[True], ends[False])


class OwnLayout(hf.Trainer):
    """Saves and loads its own way, on one rank, as the trainers of sentence-transformers do."""

    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        self.saves = getattr(self, "saves", 0) + 1

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(f"{output_dir}/inner")

    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict(load_file(f"{folder}/inner/model.safetensors"))


def _own_layout(folder, only_model):
    class Ours(TrainerMixin, OwnLayout):
        pass

    ends = {}
    for kind, own in ((OwnLayout, {}), (Ours, {"overbrim_config": CONFIG})):
        home = folder / kind.__name__
        for start in (None, str(home / "checkpoint-1")):
            settings = arguments(home, max_steps=2, save_steps=1, save_only_model=only_model)
            trainer = kind(seeded(num_hidden_layers=1), settings, train_dataset=records(20), **own)
            trainer.train(start)
            barrier()
        assert trainer.saves == 1
        ends[kind] = load_file(home / "checkpoint-2/inner/model.safetensors")
    assert_same(ends[Ours], ends[OwnLayout])


@pytest.mark.parametrize(("count", "only_model"), [(1, True), (2, False)])
def test_a_subclass_saves_and_loads_its_own_way(ranks, tmp_path, count, only_model):
    on_ranks(ranks, count, launched, _own_layout, tmp_path, only_model)


def test_a_model_may_be_given_by_name_and_called_before_training(tmp_path):
    (teacher := seeded()).save_pretrained(tmp_path / "base")
    ours = trainer_for(True, str(tmp_path / "base"), tmp_path, max_steps=2)
    assert all(map(overbrim.lazy.is_lazy, ours.model.parameters()))
    ours._move_model_to_device(teacher, ours.args.device)
    with torch.inference_mode():
        tokens = torch.arange(4)[None]
        assert torch.equal(ours.model(tokens).logits, teacher(tokens).logits)
    assert overbrim.stats(teacher).host_bytes and not overbrim.stats(teacher).host_parameters
    ours.train()
    (stock := trainer_for(False, seeded(), tmp_path, max_steps=2)).train()
    assert_same(weights(ours), weights(stock))


class _CountingDropout(torch.nn.Dropout):
    """Counts the calls of ``train``, as a layer that reacts to them would see them."""

    calls = 0

    def train(self, mode=True):
        self.calls += mode
        return super().train(mode)


@pytest.mark.parametrize("reacts", [False, True])
def test_a_step_walks_the_model_to_set_its_mode_only_if_that_matters(tmp_path, reacts):
    class Evaluates(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.transformer.drop.eval()

    trainers, walked = [], []
    for ours in (False, True):
        model = seeded(gpt2, embd_pdrop=0.5)
        if reacts:
            model.transformer.drop = _CountingDropout(0.5)
        given = {"callbacks": [Evaluates()]}
        trainers.append(trainer_for(ours, model, tmp_path, given=given, save_strategy="no"))
        children = mock.Mock(wraps=model.lm_head.children)
        with mock.patch.object(model.lm_head, "children", children):
            trainers[-1].train()
        walked.append(children.call_count)
    assert_same(*map(weights, trainers))
    if reacts:
        assert len({trainer.model.transformer.drop.calls for trainer in trainers}) == 1
    else:
        assert walked[1] < walked[0]


def test_a_subclass_may_clip_a_part_of_the_model(tmp_path):
    trainers = []
    for base in (hf.Trainer, Trainer):

        class ClipsTheHead(base):
            def _clip_grad_norm(self, model):
                return super()._clip_grad_norm(model.lm_head)

        settings = arguments(tmp_path, max_grad_norm=0.01, max_steps=3, save_strategy="no")
        trainers.append(ClipsTheHead(seeded(), settings, train_dataset=records(20)))
        trainers[-1].train()
    assert_same(*map(weights, trainers))
