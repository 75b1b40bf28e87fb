"""The Trainer's ``optim`` values and Lightning's gradual fine-tuning, against their stock runs."""

import dataclasses

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint

from tests.integrations import test_lightning as lightning
from tests.integrations.test_trainer import CONFIG, assert_same, seeded, trainer_for, weights

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("name", ["adafactor", "schedule_free_adamw"])
def test_optim_matches_the_stock_trainer_across_a_resume(tmp_path, name):
    options = {"optim": name, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3}
    options |= {"eval_strategy": "steps", "eval_steps": 2}  # It calls optimizer.eval().
    stock = trainer_for(False, seeded(), tmp_path / "stock", **options)
    stock.train()
    ours = trainer_for(True, seeded(), tmp_path / "ours", **options)
    ours.train()
    assert_same(weights(ours), weights(stock))
    resumed = trainer_for(True, seeded(), tmp_path / "resumed", **options)
    resumed.train(str(tmp_path / "ours/checkpoint-2"))
    assert_same(weights(resumed), weights(stock))


@pytest.mark.parametrize(
    ("name", "moments"), [("paged_adamw_8bit", "int8"), ("paged_adamw_32bit", "fp32")]
)
def test_paged_and_8_bit_adams_become_overbrims_own(tmp_path, name, moments):
    options = {"max_steps": 3, "save_strategy": "no"}
    given = {"overbrim_config": dataclasses.replace(CONFIG, moments=moments)}
    expected = trainer_for(True, seeded(), tmp_path, given=given, optim="adamw_torch", **options)
    expected.train()
    ours = trainer_for(True, seeded(), tmp_path, optim=name, **options)
    with pytest.warns(UserWarning, match=f"{name}' runs as Overbrim's own AdamW .*{moments}"):
        ours.train()
    torch.testing.assert_close(weights(ours), weights(expected), rtol=0, atol=0)
    assert ours.args.optim == name


class Backboned(lightning.Regression):
    @property
    def backbone(self):
        return self.body

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), lr=1e-2, eps=1e-4)

    def on_train_start(self):
        # Lightning restores the groups of a resumed run, and not what had been unfrozen.
        for group in self.trainer.optimizers[0].param_groups:
            for param in group["params"]:
                param.requires_grad_(True)


def _fine_tune_gradually(folder):
    models = {}
    for ours in (False, True):
        start = None
        for epochs in (2, 3):
            saver = ModelCheckpoint(folder / f"{ours}-{epochs}", "last")
            callbacks = [BackboneFinetuning(unfreeze_backbone_at_epoch=1), saver]
            trainer = lightning.trainer_for(ours, folder, callbacks=callbacks, max_epochs=epochs)
            models[ours, epochs] = lightning.fit(trainer, Backboned(), start)
            start = folder / f"{ours}-{epochs}" / "last.ckpt"
            assert len(trainer.optimizers[0].param_groups) == 2
    for epochs in (2, 3):
        lightning.assert_same(models[True, epochs], models[False, epochs])
    return models[True, 3].state_dict()["body.0.weight"]


def test_lightnings_gradual_fine_tuning_matches_across_a_resume(tmp_path):
    tuned = _fine_tune_gradually(tmp_path)
    assert not torch.allclose(tuned, Backboned().body[0].weight)
