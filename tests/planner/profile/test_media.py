"""The estimates for images and video, against meta runs of real shapes."""

import pytest
import torch

import overbrim
from overbrim.blocks.search import find_blocks
from overbrim.engine import estimator_for
from overbrim.forecast.predict import plan_for_gpu
from overbrim.ops.fused_loss import fuse_losses
from overbrim.ops.sliced_loss import slice_losses
from overbrim.planner.activation_profile import Mode, peak_bytes
from overbrim.planner.profile.costs import CostModel
from overbrim.planner.rates import Rates
from overbrim.platform.gpu_models import H100
from tests.support.image_models import IMAGE_MODELS, flux, flux_batch
from tests.support.training import adamw


def meta_run(model, batch):
    seen = []
    plan_for_gpu(
        H100,
        model,
        adamw(model),
        overbrim.Config(precision="bf16", compile=False, device_memory="900GiB"),
        example_inputs=batch,
        ranks=1,
        micro_batches=1,
        observe=lambda request, profile: seen.append(profile),
    )
    return seen[0]


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_the_estimate_leans_high_of_a_meta_run(name):
    build, batch = IMAGE_MODELS[name]()
    with torch.device("meta"):
        model = build()
    true = meta_run(model, batch)
    slice_losses(model, "auto", 0)
    fuse_losses(model)
    estimator, inputs = estimator_for(model, 2), list(batch.values())
    rows, media = estimator.batch_shape(inputs)[0], estimator.media(inputs)
    profiles = estimator.for_rows(rows, labelled="labels" in batch, media=media), true
    for mode in (Mode.RECOMPUTE, Mode.OFFLOAD):
        estimated, true = (peak_bytes(each, [mode] * len(each.blocks)) for each in profiles)
        assert 1 < estimated / true < 3.5


def test_the_size_of_a_batch_follows_its_image_tokens():
    with torch.device("meta"):
        model = flux()
    estimator, sizes, peaks = estimator_for(model, 2), [], []
    for batch in flux_batch(1024), flux_batch(4096):
        inputs = list(batch.values())
        rows, media = estimator.batch_shape(inputs)[0], estimator.media(inputs)
        sizes.append(estimator.batch_size(inputs, rows, media))
        peaks.append(meta_run(model, batch).blocks[1].saved_bytes)
    assert sizes[1] / sizes[0] == pytest.approx(peaks[1] / peaks[0], rel=0.1)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_whole_block_of_flux_has_about_the_times_of_a_meta_run(frozen):
    with torch.device("meta"):
        model, hidden = flux(), torch.empty(1, 4096, 3072)
    if frozen:
        model.requires_grad_(False).x_embedder.requires_grad_(True)
    true, estimator = meta_run(model, flux_batch()), estimator_for(model, 2)
    facts = {"whole": True, "longest": 4096, "text_rows": 512, "frozen_share": frozen}
    for block, traced in zip(find_blocks(model), true.blocks, strict=True):
        forward, backward = estimator.call_seconds(block, hidden, CostModel(Rates()), **facts)
        assert 0.7 < forward / traced.forward_seconds < 1.1
        ratio = true.backward_seconds / true.forward_seconds
        assert backward / forward == pytest.approx(ratio, rel=0.15)
