import copy

import pytest
import torch
from torch import nn

import overbrim
from tests.support.training import PLANS, STREAMED, on_ranks, place, prepare, working_dtypes
from tests.support.training_cases import CASES, WIDTH, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def check_mixed_precision(precision, options):
    """The reference is the textbook recipe: half weights, stepped through fp32 masters."""
    torch.manual_seed(0)
    ours = CASES["plain"].build().to(device())
    masters, half = copy.deepcopy(ours), copy.deepcopy(ours).to(DTYPES[precision])
    reference = torch.optim.AdamW(masters.parameters(), 1e-5, eps=1e-4)
    optimizer = torch.optim.AdamW(ours.parameters(), 1e-5, eps=1e-4)
    prepare(ours, optimizer, precision=precision, **options)
    torch.testing.assert_close(
        ours.state_dict(), masters.state_dict(), rtol=0, atol=0, check_device=False
    )
    scale = 2.0**16 if precision == "fp16" else 1.0
    for _ in range(5):
        x = torch.randn(6, WIDTH).to(device())
        optimizer.backward(ours(x).float().square().mean())
        (half(x.to(DTYPES[precision])).float().square().mean() * scale).backward()
        for master, param in zip(masters.parameters(), half.parameters(), strict=True):
            master.grad, param.grad = param.grad.float() / scale, None
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.05) for model in (ours, masters)]
        torch.testing.assert_close(*norms)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        half.load_state_dict(masters.state_dict())
    # Each update is far below a half-precision ulp, so only a true master can follow.
    close = {"rtol": 0, "atol": 2e-7, "check_device": False}
    torch.testing.assert_close(ours.state_dict(), masters.state_dict(), **close)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("count", "precision"), [(1, "bf16"), (1, "fp16"), (2, "bf16"), (2, "fp16")]
)
def test_half_precision_follows_fp32_masters(ranks, count, precision, plan):
    on_ranks(ranks, count, check_mixed_precision, precision, PLANS[plan])


def check_loss_scale():
    model = nn.Linear(2, 1, bias=False)
    _, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.5), precision="fp16")
    start = model.state_dict()["weight"].clone()
    x = torch.full((2,), 3.0 * (place()[0] == 0), device=device())
    model(x).sum().backward()
    with pytest.raises(overbrim.OverbrimError, match=r"optimizer\.backward"):
        optimizer.step()
    optimizer.zero_grad()
    for scale in (32768, 16384):  # 3 x 32768 is still too large for fp16.
        optimizer.backward(model(x).sum())
        with pytest.warns(RuntimeWarning, match=f"loss scale is now {scale}"):
            optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(model.state_dict()["weight"], start)
    optimizer.backward(model(x).sum())
    optimizer.step()
    torch.testing.assert_close(model.state_dict()["weight"], start - 1.5 / place()[1])


@pytest.mark.parametrize("count", [1, 2])
def test_overflow_backs_the_scale_off_on_every_rank(ranks, count):
    on_ranks(ranks, count, check_loss_scale)


@pytest.mark.parametrize("name", CASES)
def test_case_in_bf16_stays_near_fp32(name):
    case, losses = CASES[name], {}
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        model = case.build()
        _, optimizer = prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), precision=precision, **STREAMED
        )
        for step in range(3):
            losses[precision] = case.loss(model, torch.Generator().manual_seed(0), step, 0)
            losses[precision].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert losses["bf16"].item() == pytest.approx(losses["fp32"].item(), rel=0.02)


def test_buffers_batch_norm_and_fp64_keep_their_dtype():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2).double())
    prepare(model, torch.optim.AdamW(model.parameters()), precision="bf16")
    dtypes = [*map(working_dtypes(model).get, ["0.weight", "1.weight"]), model[1].running_var.dtype]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    assert model(torch.randn(4, 2, device=device())).dtype == torch.float64
    assert model.state_dict()["0.weight"].dtype == torch.float32


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("precision", DTYPES)
def test_edit_reaches_the_master_and_spares_the_rest(precision, plan):
    model = nn.Linear(8, 8, bias=False)
    expected = model.weight.detach().clone()
    prepare(model, torch.optim.AdamW(model.parameters()), precision=precision, **PLANS[plan])
    model.weight.data[0] = expected[0] = 0
    assert torch.equal(model.state_dict()["weight"], expected)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edited_weight_is_the_edit(plan, dtype):
    model = nn.Linear(8, 8, bias=False).to(dtype)
    prepare(model, torch.optim.AdamW(model.parameters()), precision="bf16", **PLANS[plan])
    model.weight.data.fill_(1.5)
    assert (model.state_dict()["weight"] == 1.5).all()


def test_edit_that_is_undone_spares_the_master():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(12)))
    expected = copy.deepcopy(model.state_dict())
    prepare(
        model, torch.optim.AdamW(model.parameters()), precision="bf16", chunk_size=1, **STREAMED
    )
    for _ in range(2):  # Each pass evicts what it has edited.
        for param in model.parameters():
            param.data.neg_()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
