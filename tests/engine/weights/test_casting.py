"""A prepared model takes ``to(dtype)`` and its kin."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import overbrim
from tests.support.training import PLANS, STREAMED, on_ranks, place, prepare
from tests.support.twins import assert_alike, batch, layers, sgd, train

pytestmark = pytest.mark.any_device
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def check_round_trips():
    for options in (PLANS["device-resident"], STREAMED):
        for dtype in DTYPES:

            def program(model, optimizer, dtype=dtype):
                train(model, optimizer)
                before = model.state_dict()
                cast = copy.deepcopy(model.to(dtype).state_dict())
                # Many fp16 values lie midway between two in bf16, and either is a right rounding.
                train(model.float(), optimizer, steps=dtype != torch.float16)
                return before, cast

            assert_alike(program, options)


@pytest.mark.parametrize("count", [1, 2])
def test_a_cast_and_back_is_plain_pytorchs(ranks, count):
    on_ranks(ranks, count, check_round_trips)


def check_last_save(dtype, folder):
    model = layers().bfloat16()
    _, optimizer = prepare(model, sgd(model), precision="bf16", **STREAMED)
    train(model, optimizer)
    overbrim.export(folder, model, dtype=torch.float32)
    masters = load_file(folder / "model.safetensors")
    if place()[0] == 0:  # As diffusers' scripts do.
        expected = {name: values.to(dtype) for name, values in masters.items()}
        torch.testing.assert_close(model.to(dtype).state_dict(), expected, rtol=0, atol=0)
    torch.distributed.barrier()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_first_rank_may_cast_alone_before_a_last_save(ranks, dtype, tmp_path):
    ranks(2).run(check_last_save, dtype, tmp_path)


@pytest.mark.parametrize("plan", PLANS)
def test_a_bf16_model_that_is_widened_trains_on_as_under_autocast(plan):
    def program(model, optimizer):
        model(batch().bfloat16()).float().sum().backward()
        grad = model.float()[0].weight.grad.clone()
        optimizer.zero_grad()
        train(model, optimizer, steps=2)
        return grad

    assert_alike(program, PLANS[plan], lambda: layers().bfloat16())


def test_what_a_cast_cannot_do_is_refused():
    model = layers()
    prepare(model, sgd(model))
    with pytest.raises(overbrim.Unsupported, match="only between 16, 32 and 64 bits"):
        model.to(torch.float8_e4m3fn)
    with pytest.raises(overbrim.Unsupported, match="cannot be moved"):
        model.to("meta")
    with pytest.raises(overbrim.Unsupported, match="float64 after prepare"):
        model.double()(batch().double())
    assert model.float()(batch()).dtype == torch.float32
