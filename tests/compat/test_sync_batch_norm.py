"""BatchNorm over the batches of all CPU ranks, against plain BatchNorm on their concatenation."""

import copy

import pytest
import torch
from torch import nn

from overbrim.compat.booster.sync_batch_norm import synchronize_batch_norms
from tests.support.training import place


def check_uneven_batches():
    torch.manual_seed(0)
    mine = [slice(0, 1), slice(1, 6)][place()[0]]
    for plain, shape in (
        (nn.BatchNorm1d(3, momentum=None), (6, 3)),
        (nn.BatchNorm1d(3, affine=False, track_running_stats=False), (6, 3, 4)),
        (nn.BatchNorm2d(3), (6, 3, 2, 2)),
    ):
        ours = synchronize_batch_norms(copy.deepcopy(plain))
        for training in (True, True, False):
            x, target = torch.randn(shape).add(5).requires_grad_(), torch.randn(shape)
            rows = slice(None) if not training else mine  # torch does not synchronize evaluation.
            outputs = plain.train(training)(x), ours.train(training)(x[rows])
            torch.testing.assert_close(outputs[1], outputs[0][rows])
            (expected,) = torch.autograd.grad(outputs[0], x, target)
            (found,) = torch.autograd.grad(outputs[1], x, target[rows])
            torch.testing.assert_close(found[rows], expected[rows])
            torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, torch's own class is used")
def test_outputs_gradients_and_running_statistics(ranks):
    ranks(2).run(check_uneven_batches)
