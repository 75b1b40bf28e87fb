"""OverbrimStrategy against Lightning's own strategies."""

import logging
import os
import signal
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import overbrim
from overbrim.engine.preparation.api import engine_of
from overbrim.integrations.lightning import OverbrimStrategy, parallel_strategy
from tests.support.training import STREAMED, no_whole_copies, on_ranks, place, working_dtypes

CONFIG = overbrim.Config(**STREAMED, chunk_size=512, timeout=60)
any_device = pytest.mark.any_device


class Regression(L.LightningModule):
    def __init__(self, width=12, build=True):
        super().__init__()
        self.save_hyperparameters({"width": width})
        if build:
            self.build()

    def build(self):
        torch.manual_seed(0)
        width = self.hparams.width
        self.body = nn.Sequential(nn.Linear(6, width), nn.LayerNorm(width), nn.Dropout(0.1))
        self.head = nn.Linear(width, 2)
        self.error = torchmetrics.MeanAbsoluteError()

    def outputs(self, inputs):
        # A weight outside its module, in a step that never calls the root's forward.
        return self.body(inputs).tanh() @ self.head.weight.T + self.head.bias

    def training_step(self, batch):
        return F.mse_loss(self.outputs(batch[0]), batch[1])

    def validation_step(self, batch):
        assert self.device == batch[0].device
        self.error(self.outputs(batch[0]), batch[1])
        self.log("error", self.error)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(shuffle=False):
    data = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(data[:, :6], data[:, 6:]), batch_size=3, shuffle=shuffle)


class AlreadyLaunched(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return place()[0]


def trainer_for(ours, folder, **changes):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    count = place()[1]
    settings = {
        "strategy": OverbrimStrategy(CONFIG) if ours else "ddp" if count > 1 else "auto",
        "devices": count,
        "plugins": [AlreadyLaunched()],
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "default_root_dir": folder,
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": "callbacks" in changes,
    }
    return L.Trainer(**settings | changes)


def fit(trainer, model, start=None):
    torch.manual_seed(1)
    trainer.fit(model, loader(shuffle=True), loader(), ckpt_path=start)
    return model


def assert_same(ours, stock, tolerance=1e-5):
    pair = ours.state_dict(), stock.state_dict()
    torch.testing.assert_close(*pair, rtol=0, atol=tolerance, check_device=False)


def _fit_save_resume(folder):
    first, resumed, errors = {}, {}, {}
    for ours in (False, True):
        home = folder / str(ours)
        saver = ModelCheckpoint(home, "{epoch}", monitor="error", save_last=True)
        with no_whole_copies():
            first[ours] = fit(trainer_for(ours, home, callbacks=[saver]), Regression())
            trainer = trainer_for(ours, home, max_epochs=4)
            resumed[ours] = fit(trainer, Regression(), home / "last.ckpt")
            best = saver.best_model_path
            errors[ours] = trainer_for(ours, home).test(Regression(), loader(), best, verbose=False)
    assert_same(first[True], first[False])
    assert_same(resumed[True], resumed[False])
    torch.testing.assert_close(errors[True], errors[False], rtol=0, atol=1e-5)
    listed = [sorted(path.name for path in (folder / run).iterdir()) for run in ("True", "False")]
    assert listed[0] == listed[1]
    assert len(list((folder / "True/last.ckpt").iterdir())) == 2  # The older state is gone.

    # From a stock file, which the next save replaces.
    trainer, path = trainer_for(True, folder, max_epochs=4), folder / "False/last.ckpt"
    assert_same(fit(trainer, Regression(), path), resumed[False])
    trainer.save_checkpoint(path, weights_only=True)
    trainer_for(True, folder).validate(loaded := Regression(), loader(), path, verbose=False)
    assert_same(loaded, resumed[False])


@pytest.mark.parametrize("count", [pytest.param(1, marks=any_device), 2])
def test_fitting_and_resuming_match_the_stock_strategies(ranks, tmp_path, count):
    on_ranks(ranks, count, _fit_save_resume, tmp_path)


class OneCycle(Regression):
    def configure_optimizers(self):
        (optimizer,), _ = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches  # Unknown during validate.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Momentum(Regression):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@any_device
@pytest.mark.parametrize("kind", [OneCycle, Momentum])
def test_validating_first_and_fitting_twice(tmp_path, kind):
    models, errors = {}, {}
    for ours in (False, True):
        trainer, models[ours] = trainer_for(ours, tmp_path), kind()
        errors[ours] = trainer.validate(models[ours], loader(), verbose=False)
        fit(trainer, models[ours])
        fit(trainer_for(ours, tmp_path, gradient_clip_algorithm="value"), models[ours])
    assert_same(models[True], models[False])
    torch.testing.assert_close(errors[True], errors[False], rtol=0, atol=1e-5)


class Manual(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch))
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()

    def configure_optimizers(self):
        body = torch.optim.Adam(self.body.parameters(), lr=1e-2, eps=1e-4)
        return body, torch.optim.SGD(self.head.parameters(), lr=0.1)


def test_manual_optimization_with_two_optimizers(tmp_path):
    manual = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    ours, stock = (fit(trainer_for(each, tmp_path, **manual), Manual()) for each in (True, False))
    assert_same(ours, stock)


class Deferred(Regression):
    def configure_model(self):
        self.build()
        self.was_lazy = overbrim.lazy.is_lazy(self.head.weight)


def test_configure_model_builds_lazily(tmp_path):
    ours, stock = (
        fit(trainer_for(each, tmp_path), Deferred(build=False)) for each in (True, False)
    )
    assert ours.was_lazy
    assert_same(ours, stock)


class Gentle(Regression):
    """Its loss is small enough that fp16's first scale skips no step."""

    def __init__(self):
        super().__init__()
        self.body[2].p = 0.0  # Masks depend on the dtype.

    def training_step(self, batch):
        return super().training_step(batch).float() / 16

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.6, momentum=0.9)


@any_device
@pytest.mark.parametrize(
    ("precision", "working"),
    [("bf16-mixed", torch.bfloat16), ("bf16-true", torch.bfloat16), ("16-true", torch.float16)],
)
def test_precision_sets_the_working_dtype(tmp_path, precision, working):
    ours = fit(trainer_for(True, tmp_path, precision=precision, gradient_clip_val=0.02), Gentle())
    assert set(working_dtypes(ours).values()) == {working}
    exact = fit(trainer_for(False, tmp_path, gradient_clip_val=0.02), Gentle())
    assert (exact.head.weight - Gentle().head.weight).abs().max() > 0.05
    assert_same(ours, exact, tolerance=torch.finfo(torch.bfloat16).eps)


def test_the_learning_rate_finder_leaves_the_model_as_it_was(tmp_path):
    model = Regression()
    tuner = L.pytorch.tuner.Tuner(trainer_for(True, tmp_path, accumulate_grad_batches=1))
    found = tuner.lr_find(model, loader(), num_training=4, update_attr=False)
    assert len(found.results["loss"]) > 1
    assert_same(model, Regression(), tolerance=0)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("64-true", {"precision": "64-true"}),
        ("sync_batchnorm", {"sync_batchnorm": True}),
        ("AsyncCheckpointIO", {"plugins": [AsyncCheckpointIO()]}),
        ("StochasticWeightAveraging", {"callbacks": [StochasticWeightAveraging(0.1)]}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(tmp_path, name, option):
    with pytest.raises(overbrim.Unsupported, match=name):
        fit(trainer_for(True, tmp_path, **option), Regression())


def test_bad_input_is_explained(tmp_path):
    strategy = OverbrimStrategy(overbrim.Config(precision="fp32"))
    with pytest.raises(overbrim.InvalidInput, match="'bf16-mixed' contradicts"):
        L.Trainer(strategy=strategy, precision="bf16-mixed")
    with pytest.raises(overbrim.CheckpointError, match=r"no lightning\.pt"):
        fit(trainer_for(True, tmp_path), Regression(), tmp_path)

    fit(trainer := trainer_for(True, tmp_path, max_epochs=1), model := Regression())
    trainer.save_checkpoint(tmp_path / "narrow.ckpt")
    with pytest.raises(overbrim.CheckpointError, match="another model"):
        fit(trainer_for(True, tmp_path), Regression(width=16), tmp_path / "narrow.ckpt")
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters())
    with pytest.raises(overbrim.Unsupported, match="prepared for AdamW"):
        fit(trainer_for(True, tmp_path), model)


class Requeued(Regression):
    """The signal reaches each rank at another point of its second batch."""

    def training_step(self, batch):
        if self.global_step == 1 and self.global_rank == 0:
            signal.raise_signal(signal.SIGUSR1)
        return super().training_step(batch)

    def on_after_backward(self):
        if self.global_step == 1 and self.global_rank == 1:
            signal.raise_signal(signal.SIGUSR1)


def check_requeue(folder):
    rank, count = place()
    job = {"SLURM_NTASKS": count, "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": 7, "SLURM_NODEID": 0}
    job |= {"SLURM_LOCALID": rank, "SLURM_PROCID": rank, "SLURM_NTASKS_PER_NODE": count}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in job.items()}),
        mock.patch.object(signal_connector, "call", return_value=0) as scontrol,
    ):
        strategy = OverbrimStrategy(CONFIG)
        L.Trainer(
            strategy=strategy,
            accelerator="cpu",
            devices=count,
            max_steps=3,
            default_root_dir=folder,
            **quiet,
        ).fit(Requeued(), loader())
    assert scontrol.call_count == (rank == 0)
    assert strategy.load_checkpoint(folder / "hpc_ckpt_1.ckpt")["global_step"] == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="the Trainer is on the CPU")
@pytest.mark.parametrize("count", [1, 2])
def test_a_slurm_requeue_saves_between_batches(ranks, count, tmp_path):
    on_ranks(ranks, count, check_requeue, tmp_path)


class Slim(Regression):
    """Keeps its frozen body out of checkpoints."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {k: v for k, v in state.items() if k.startswith("head.")}


def _slim(folder):
    saved, resumed = {}, {}
    for ours in (False, True):
        fit(trainer := trainer_for(ours, folder, max_epochs=1), Slim())
        trainer.save_checkpoint(path := folder / f"{ours}.ckpt")
        saved[ours] = [torch.load(path)[key] for key in ("state_dict", "optimizer_states")]
        resumed[ours] = fit(trainer_for(ours, folder), Slim(), path)
    torch.testing.assert_close(*(each[0] for each in saved.values()), rtol=0, atol=1e-5)
    torch.testing.assert_close(*(each[1][0]["state"] for each in saved.values()), rtol=0, atol=1e-5)
    assert_same(resumed[True], resumed[False])


@pytest.mark.parametrize("count", [1, 2])
def test_a_hook_that_drops_weights_gives_the_stock_file(ranks, tmp_path, count):
    on_ranks(ranks, count, _slim, tmp_path)


class EditsOnLoad(Regression):
    def __init__(self):
        super().__init__()
        self.strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["head.bias"]
        checkpoint["state_dict"]["head.weight"].mul_(0.5)


class WithMore(Regression):
    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.register_buffer("more", torch.ones(2))


@pytest.mark.parametrize("kind", [EditsOnLoad, WithMore])
def test_loading_follows_hooks_and_strict_loading(tmp_path, kind):
    resumed = {}
    for ours in (False, True):
        fit(trainer := trainer_for(ours, tmp_path, max_epochs=1), Regression())
        trainer.save_checkpoint(path := tmp_path / f"{ours}.ckpt")
        resumed[ours] = fit(trainer_for(ours, tmp_path), kind(), path)
    assert_same(resumed[True], resumed[False])


def test_a_stock_checkpoints_loss_scale_is_resumed(tmp_path):
    fit(trainer := trainer_for(False, tmp_path, max_epochs=1), Gentle())
    trainer.save_checkpoint(path := tmp_path / "stock.ckpt")
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()
    torch.save(torch.load(path) | {"MixedPrecision": scaler}, path)
    model = fit(trainer_for(True, tmp_path, precision="16-true"), Gentle(), path)
    assert engine_of(model, "").loss_scale_state() == {"value": 8.0, "good_steps": 4}


class MakesTensors(Deferred):
    def training_step(self, batch):
        self.made = torch.ones(2).dtype
        return super().training_step(batch)


def test_true_precision_sets_the_default_dtype(tmp_path):
    models = {}
    for ours in (False, True):
        trainer = trainer_for(ours, tmp_path, precision="bf16-true", max_steps=1)
        with trainer.init_module():
            assert torch.ones(2).dtype == torch.bfloat16
        models[ours] = fit(trainer, MakesTensors(build=False))
    assert models[True].made == models[False].made == torch.bfloat16


def test_the_process_group_waits_as_long_as_the_config_says():
    strategy = OverbrimStrategy(overbrim.Config(timeout=7200))
    L.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False)
    with (
        mock.patch.object(parallel_strategy, "_init_dist_connection") as connect,
        mock.patch.object(parallel_strategy.rank_zero_only, "rank"),
    ):
        parallel_strategy.RankStrategy.setup_environment(strategy)
    assert connect.call_args.kwargs == {"timeout": timedelta(hours=2), "device_id": None}


class Failing(Regression):
    failing_ranks = ()

    def training_step(self, batch):
        if self.global_step == 1 and self.global_rank in self.failing_ranks:
            raise ZeroDivisionError
        return super().training_step(batch)

    def on_train_batch_start(self, *_):
        if self.global_step == 1 and self.global_rank not in self.failing_ranks:
            torch.distributed.barrier()  # It stands for the step, and the test releases it.
            self.trainer.checkpoint_callback.save_on_exception = False
            raise ZeroDivisionError


def _save_on_exception(folder, failing_ranks):
    (model := Failing()).failing_ranks = failing_ranks
    saver = ModelCheckpoint(folder, "{step}", save_on_exception=True)
    with (
        mock.patch.object(
            parallel_strategy, "WAIT_SECONDS", 60 if len(failing_ranks) == place()[1] else 0
        ),
        pytest.raises(ZeroDivisionError),
    ):
        fit(trainer_for(True, folder, callbacks=[saver]), model)
    if len(failing_ranks) < place()[1] and place()[0] in failing_ranks:
        torch.distributed.barrier()
    path = folder / "step=1.ckpt"
    assert path.is_dir() == (len(failing_ranks) == place()[1])
    trainer_for(True, folder).validate(loaded := Regression(), loader(), path, verbose=False)
    assert_same(loaded, model, tolerance=0)


@pytest.mark.parametrize(("count", "failing_ranks"), [(1, [0]), (2, [0, 1]), (2, [1])])
def test_save_on_exception(ranks, tmp_path, count, failing_ranks):
    on_ranks(ranks, count, _save_on_exception, tmp_path, failing_ranks)
