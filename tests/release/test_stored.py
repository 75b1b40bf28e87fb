"""What a release stored is read back exactly, and training goes on from it."""

import shutil

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.testing import assert_close

from overbrim.integrations.transformers import Trainer
from tests.release import HERE, RELEASES, read, runs, training

CHECKPOINTS = [(release, name) for release in RELEASES for name in read(release, "checkpoints")]
# How far two steps may end from the reference's, as a share of the distance that they cover.
FP32, BF16, INT8_MOMENTS = 1e-4, 2**-5, 2**-4


def releases_with(name):
    return [release for release in RELEASES if (HERE / release / name).exists()]


def stored(release, name):
    tensors = load_file(HERE / release / "stored.safetensors").items()
    return {key.partition("/")[2]: value for key, value in tensors if key.startswith(f"{name}/")}


def assert_exact(loaded, saved):
    assert_close(loaded, saved, rtol=0, atol=0)


def assert_same_steps(ours, reference, start, share):
    assert (ours - reference).norm() < share * (reference - start).norm()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("release", "name"), CHECKPOINTS)
def test_checkpoint(ranks, release, name, count):
    plan, saved = read(release, "checkpoints")[name], stored(release, name)
    share = FP32
    if plan["config"].get("moments") == "int8":
        share = INT8_MOMENTS
    elif plan["config"]["precision"] == "bf16" or plan["optimizer"] == "muon":
        share = BF16  # Muon multiplies in bf16 in any precision.
    job = plan, HERE / release / "checkpoints" / name
    results = [training.resume(*job)] if count == 1 else ranks(count).run(training.resume, *job)
    for loaded, ours, plain in results:
        assert_exact(loaded, saved)
        assert_same_steps(ours, plain, saved["weights"], share)


@pytest.mark.parametrize("release", releases_with("trainer"))
def test_trainer(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)  # Other tests share this process.
    folder, saved = HERE / release / "trainer", stored(release, "trainer")
    exported = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert_exact(training.weights_of(exported), saved["weights"])

    ours = runs.trainer(Trainer, seed=1, callbacks=[half_way := runs.HalfWay()])
    ours.train(resume_from_checkpoint=str(folder))
    assert_exact(half_way.snapshot, saved)
    shutil.rmtree("output")
    (stock := runs.trainer(hf.Trainer, seed=0)).train()
    last = (training.weights_of(each.model) for each in (ours, stock))
    assert_same_steps(*last, saved["weights"], FP32)


@pytest.mark.parametrize("release", releases_with("finetune"))
def test_finetune(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / release / "finetune", tmp_path / "copy"))
    saved, resume = stored(release, "finetune"), ("--config", "run/finetune.yaml", "--resume")
    assert torch.equal(runs.finetune(*resume), saved["weights"])  # No step is left to take.
    # By way of a checkpoint of the present source, which must remember how the run began.
    runs.finetune(*resume, "--steps", training.STEPS - 1)
    last = runs.finetune(*resume, "--steps", training.STEPS)
    assert_same_steps(last, saved["last"], saved["weights"], FP32)
