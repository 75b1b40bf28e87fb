"""Programs on lazy logits, against the same programs on ``F.linear``."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from overbrim.ops.lazy_logits import LazyLogits, lazy_linear
from overbrim.platform.ownership import internal
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
BATCH, LENGTH, WIDTH, VOCAB = 3, 8, 4, 53
SLICE_ROWS = 5


@internal
class _Tallest(TorchDispatchMode):
    """Finds the most rows of ``VOCAB`` columns that any operator allocates."""

    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        for each in () if op.is_view else tree_leaves(result):
            if type(each) is torch.Tensor and each.shape[-1:] == (VOCAB,) and not each.is_meta:
                self.rows = max(self.rows, each.numel() // VOCAB)
        return result


@contextmanager
def at_most_rows(rows):
    with _Tallest() as tallest:
        yield
    assert 0 < tallest.rows <= rows


def _lazy(hidden, weight, bias):
    return lazy_linear(hidden, weight, bias, SLICE_ROWS * VOCAB)


def _run(program, linear, dtype=torch.float32):
    """Return ``program(student, teacher, ids)``, and the gradients of a mix of its results."""
    torch.manual_seed(0)
    shapes = (BATCH, LENGTH, WIDTH), (VOCAB, WIDTH), (VOCAB,)
    leaves = [torch.randn(shape).to(device(), dtype).requires_grad_() for shape in shapes]
    teacher = linear(*(torch.randn(shape).to(device(), dtype) for shape in shapes))
    ids = torch.randint(VOCAB, (BATCH, LENGTH)).to(device())
    results = program(linear(*leaves), teacher, ids)
    tracked = [each for each in tree_leaves(results) if getattr(each, "requires_grad", False)]
    if tracked:
        sum((each * torch.rand(each.shape).to(device())).mean() for each in tracked).backward()
    plain = tree_map_only(LazyLogits, LazyLogits.computed, results)
    return plain, [leaf.grad for leaf in leaves]


def _chosen(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.unsqueeze(-1))


def _entropy(logits):
    return torch.logsumexp(logits, dim=-1) - torch.sum(F.softmax(logits, dim=-1) * logits, dim=-1)


def _by_logsumexp(logits, ids):
    chosen = torch.gather(logits, dim=-1, index=ids.unsqueeze(-1)).squeeze(-1)
    return chosen - torch.stack([row.logsumexp(-1) for row in logits])


def _with_metrics(logits, teacher, ids):
    with torch.no_grad():
        metrics = _entropy(logits), logits.argmax(-1), logits.mean(-1), logits.topk(3).indices
    return _chosen(logits, ids), metrics


def _view_divided_in_place(logits, teacher, ids):
    before, last = logits * 1, logits[:, -5:]
    last.div_(0.7)
    return _chosen(last, ids[:, -5:]), _entropy(logits), _entropy(before)


def _learned_temperatures(logits, teacher, ids):
    one = torch.tensor(0.7, device=device(), requires_grad=True)
    each = torch.rand(BATCH, 1, 1).add(0.5).to(device()).requires_grad_()
    loss = _chosen(logits / one / each, ids).mean()
    return loss, torch.autograd.grad(loss, (one, each), retain_graph=True)


def _operands_edited_later(logits, teacher, ids):
    shift, scale = torch.rand(VOCAB).to(device()), torch.tensor(2.0)
    moved, mask = logits + shift, ids > 9
    scaled, picked = teacher * scale, teacher[mask]
    shift.zero_(), scale.zero_(), mask.zero_(), teacher.mul_(3)
    return _entropy(moved), _entropy(scaled), _entropy(picked)


def _jensen_shannon(logits, teacher, ids):
    ours, theirs = (F.log_softmax(each[:, :-1].float() / 2, dim=-1) for each in (logits, teacher))
    half = torch.tensor(0.5, device=device())
    mixture = torch.logsumexp(torch.stack([ours + half.log(), theirs + half.log()]), dim=0)
    terms = [F.kl_div(mixture, p, reduction="none", log_target=True) for p in (ours, theirs)]
    return (half * terms[0] + half * terms[1])[ids[:, 1:] > 9].sum()


def _cross_entropy(**options):
    def program(logits, teacher, ids):
        rows, labels = logits[:, :-1].contiguous().view(-1, VOCAB), ids[:, 1:].flatten()
        return F.cross_entropy(rows, labels.masked_fill(labels < 9, -100), **options)

    return program


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, forward):
        return forward(logits)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3, None


def _hooked(logits, teacher, ids):
    cooled = logits / 2
    result = _chosen(cooled, ids)
    cooled.register_hook(lambda grad: grad.clamp(min=0))
    return result


def _checkpointed(reentrant):
    return lambda x, t, ids: checkpoint(_chosen, x, ids, use_reentrant=reentrant)


def _categorical(logits, teacher, ids):
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(ids), distribution.entropy()


LAZY = {
    "shifted": lambda x, t, ids: _chosen(x[:, :-1][:, -4:].float() / 0.7, ids[:, -4:]),
    "logsumexp of each row": lambda x, t, ids: _by_logsumexp(x.double(), ids).float(),
    "selected": lambda x, t, ids: [_chosen(x[at], ids[at]) for at in range(BATCH)],
    "one row of many": lambda x, t, ids: _chosen(x.unbind()[1], ids[1]),
    "one token": lambda x, t, ids: x[1, 2].softmax(0).square().sum(),
    "split": lambda x, t, ids: [_entropy(c) for c in x[:, 1:].reshape(-1, VOCAB).split(8)],
    "transposed": lambda x, t, ids: _chosen(x.transpose(0, 1).contiguous(), ids.T),
    "normalized": lambda x, t, ids: torch.take_along_dim(
        x - x.logsumexp(-1, keepdim=True), torch.stack([ids, ids // 2, ids], -1), dim=2
    ),
    "soft-capped": lambda x, t, ids: _entropy((x / 2).tanh() * 2),
    "masked rows": lambda x, t, ids: _chosen(x[ids > 9], ids[ids > 9]),
    "no rows": lambda x, t, ids: x[ids < 0].sum() + _entropy(x),
    "indexed rows": lambda x, t, ids: _entropy(x[[2, 0], [1, 5]]) + _entropy(x[:, [3, 1]]),
    "means": lambda x, t, ids: (x.mean(), x.mean(-1), x.sum((0, 2)), x.mean((1, -1), True)),
    "extremes": lambda x, t, ids: (*x.max(-1), *x.topk(2), *x.min(2, True), x.amax(-1)),
    "edited after max": lambda x, t, ids: (x.max(-1).values, _entropy(x.div_(2))),
    "metrics": _with_metrics,
    "divided in place": lambda x, t, ids: _chosen(x.div_(0.7), ids),
    "view divided in place": _view_divided_in_place,
    "edited without gradients": lambda x, t, ids: (x.data.mul_(2).sum(-1), _entropy(x)),
    "learned temperatures": _learned_temperatures,
    "operands edited later": _operands_edited_later,
    "cross entropy": _cross_entropy(),
    "cross entropy of each": _cross_entropy(reduction="none"),
    "smoothed cross entropy": _cross_entropy(reduction="sum", label_smoothing=0.1),
    "soft labels": lambda x, t, ids: F.cross_entropy(x.flatten(0, 1), t.flatten(0, 1).softmax(1)),
    "forward KL": lambda x, t, ids: F.kl_div(
        x.log_softmax(-1), t.softmax(-1), reduction="batchmean"
    ),
    "reverse KL": lambda x, t, ids: F.kl_div(t.log_softmax(-1), x.softmax(-1), reduction="sum"),
    "KL by hand": lambda x, t, ids: (x.softmax(2) * (x.log_softmax(2) - t.log_softmax(2))).sum(2),
    "Jensen-Shannon": _jensen_shannon,
    "straight through": lambda x, t, ids: _entropy(_ScaledGradient.apply(x, torch.round) + x),
    "scaled gradient": lambda x, t, ids: _chosen(_ScaledGradient.apply(x, lambda y: y), ids),
    "hooked": _hooked,
    "checkpointed": _checkpointed(False),
    "checkpointed, reentrant": _checkpointed(True),
    "categorical": _categorical,
}


@pytest.mark.parametrize("name", LAZY)
def test_losses_never_make_more_than_a_slice(name):
    stacked = 2 if name == "Jensen-Shannon" else 1
    with at_most_rows(stacked * SLICE_ROWS):
        found = _run(LAZY[name], _lazy)
    torch.testing.assert_close(found, _run(LAZY[name], F.linear))


def _aliases(logits, teacher, ids):
    first, second, earlier = logits[:, 1:], logits.detach()[1], logits.exp()
    first[..., 3] = -2.0
    second.mul_(2)
    logits[0].add_(1)
    return first, second, earlier, _entropy(logits)


def _retained(logits, teacher, ids):
    loss = _chosen(logits, ids).sum()
    logits.retain_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    return logits.grad


def _backward_from_and_to_them(logits, teacher, ids):
    cooled = logits[:, 1:] / 2
    cooled.backward(teacher[:, 1:], retain_graph=True)
    _entropy(cooled).sum().backward(inputs=[logits])
    return logits.grad


def _made_a_leaf(logits, teacher, ids):
    leaf = logits.detach().requires_grad_()
    _entropy(leaf).sum().backward()
    return leaf.grad


def _gradient_penalty(logits, teacher, ids):
    loss = _by_logsumexp(logits, ids).square().mean() + _cross_entropy()(logits, teacher, ids)
    return torch.autograd.grad(loss + logits.mean(-1).square().sum(), logits, create_graph=True)


class _Kernel(torch.autograd.Function):
    """Reads memory as a Triton kernel does: from a pointer and strides."""

    @staticmethod
    def read(logits):
        start = (logits.data_ptr() - logits.untyped_storage().data_ptr()) // logits.element_size()
        empty = torch.empty(0, dtype=logits.dtype, device=logits.device)
        return empty.set_(logits.untyped_storage(), start, logits.shape, logits.stride())

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return _Kernel.read(logits).logsumexp(-1)

    @staticmethod
    def backward(ctx, grad):
        return _Kernel.read(*ctx.saved_tensors).softmax(-1) * grad.unsqueeze(-1)


def _kernel_in_a_partial_backward(logits, teacher, ids):
    return torch.autograd.grad(_Kernel.apply(logits[:, 1:]).sum(), logits)


def _rebound(logits, teacher, ids):
    logits.data = logits.data / 2
    teacher.data = torch.ones(2, VOCAB, device=device())[1:]
    return _entropy(logits), teacher + 0


def _compiled(logits, teacher, ids):
    torch.compiler.reset()
    return torch.compile(_chosen, backend="aot_eager")(logits[:, 1:], ids[:, 1:])


def _read_after_a_checkpoint(logits, teacher, ids):
    def pick(logits, ids):
        return logits.gather(-1, ids), logits.take_along_dim(ids, -1), *logits.max(-1)

    return checkpoint(pick, logits, ids.unsqueeze(-1), use_reentrant=False), logits.tolist()


def _long_chain(logits, teacher, ids):
    for _ in range(170):
        teacher = teacher.neg()
    return _entropy(teacher)


WHOLE = {
    "read": lambda x, t, ids: (x.softmax(-1), x[:, -1].tolist(), copy.deepcopy(t)),
    "other dimensions": lambda x, t, ids: (x.softmax(1), x.sum(0), x.logsumexp(1), x.max()),
    "other gathers": lambda x, t, ids: (x.gather(1, ids[..., None] % 8), _chosen(x, ids[:2, :3])),
    "part of the vocabulary": lambda x, t, ids: _entropy(x[..., :50]),
    "a row twice": lambda x, t, ids: _entropy(x[[0, 0, 1]]),
    "broadcast": lambda x, t, ids: _entropy(x - x[:, :1]),
    "strides": lambda x, t, ids: ((y := x.transpose(0, 1) * 2), y.stride()),
    "classes first": lambda x, t, ids: F.cross_entropy(x.transpose(1, 2), ids),
    "ordinary teacher": lambda x, t, ids: _entropy(x - torch.rand(x.shape).to(device())),
    "other dtype": lambda x, t, ids: t.view(torch.int32) >> 31,
    "reshaped in place": lambda x, t, ids: (_entropy(x.unsqueeze_(0)), t.transpose_(0, 1).shape),
    "written to": lambda x, t, ids: (torch.exp(x.detach(), out=t), t.sum(-1)),
    "read, then reduced": lambda x, t, ids: (x.flip(0), _chosen(x, ids), x.mean(-1)),
    "aliases": _aliases,
    "retained": _retained,
    "backward from and to them": _backward_from_and_to_them,
    "made a leaf": _made_a_leaf,
    "gradient penalty": _gradient_penalty,
    "kernel": lambda x, t, ids: _Kernel.apply(x[:, 1:-1] / 2),
    "kernel in a partial backward": _kernel_in_a_partial_backward,
    "rebound": _rebound,
    "compiled": _compiled,
    "read after a checkpoint": _read_after_a_checkpoint,
    "long chain": _long_chain,
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_is_plain_pytorchs(name):
    torch.testing.assert_close(_run(WHOLE[name], _lazy), _run(WHOLE[name], F.linear))


@pytest.mark.parametrize("name", ["shifted", "view divided in place", "cross entropy", "split"])
@pytest.mark.parametrize("made_inside", [False, True])
def test_inference_mode_stays_lazy(name, made_inside):
    def program(logits, teacher, ids):
        with torch.inference_mode():
            return LAZY[name](teacher, None, ids)

    with torch.inference_mode(made_inside):
        with at_most_rows(SLICE_ROWS):
            found = _run(program, _lazy)
        torch.testing.assert_close(found, _run(program, F.linear))


@pytest.mark.parametrize("name", ["shifted", "cross entropy", "forward KL", "KL by hand", "means"])
def test_autocast_gives_the_stock_dtypes(name):
    program = torch.autocast(device().type, torch.bfloat16)(LAZY[name])
    with at_most_rows(SLICE_ROWS):
        found, _ = _run(program, _lazy, torch.bfloat16)
    torch.testing.assert_close(found, _run(program, F.linear, torch.bfloat16)[0])


def test_a_confident_models_gradient_is_not_lost_to_rounding():
    """The gradients of gather and logsumexp nearly cancel, so they must meet in fp32."""

    def program(logits, teacher, ids):
        return _by_logsumexp(logits.float() * 8, logits.argmax(-1))

    found, expected = (_run(program, linear, torch.bfloat16) for linear in (_lazy, F.linear))
    torch.testing.assert_close(found[1][0], expected[1][0])


def test_a_small_result_holds_no_copy_of_the_weight():
    found, _ = _run(lambda x, t, ids: isinstance(t[:, -1].softmax(-1), LazyLogits), _lazy)
    assert not found


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, t, ids: x + t[:2], "must match the size"),
        (lambda x, t, ids: t[:1].expand(2, -1, -1).mul_(2), "more than one element"),
        (lambda x, t, ids: x.softmax(-1).mul_(2).sum(), "modified by an inplace operation"),
    ],
)
def test_errors_are_plain_pytorchs(program, message):
    for linear in (F.linear, _lazy):
        with pytest.raises(RuntimeError, match=message):
            _run(program, linear)
