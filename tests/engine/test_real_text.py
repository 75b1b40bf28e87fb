"""bf16 on a GPU, against autocast, on the text of Python's documentation."""

from pydoc_data.topics import topics

import pytest
import torch

import overbrim
from tests.support.models import llama
from tests.support.training import place

pytestmark = pytest.mark.gpu
STEPS, ROWS, LENGTH, RATE = 200, 32, 128, 3e-4


def loss_curve(config):
    """With no config, train plainly under autocast. Ranks split each batch."""
    rank, count = place()
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    model = llama(**sizes, num_attention_heads=4, num_key_value_heads=4, vocab_size=256).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    if config is not None:
        model, optimizer = overbrim.prepare(model, optimizer, overbrim.Config(**config))
    # Without the decay, plain fp32 and plain autocast themselves drift over 1% apart.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 20, 1 - n / STEPS))
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEPS):
        starts = torch.randint(len(text) - LENGTH, (ROWS, 1), generator=generator)
        ids = text[starts + torch.arange(LENGTH)].chunk(count)[rank].cuda()
        with torch.autocast("cuda", torch.bfloat16, enabled=config is None):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_follows(curve, reference):
    gap = ((curve - reference).abs() / reference).max()
    print(f"loss {reference[0]:.3f} -> {reference[-1]:.3f}; widest gap {gap:.3%}")
    assert reference[-1] < reference[0] / 2
    assert gap < 0.01


@pytest.mark.parametrize("weights", ["resident", "streamed"])
def test_host_state_follows_autocast(weights):
    assert_follows(loss_curve({"state": "host", "weights": weights}), loss_curve(None))


def test_two_nccl_ranks_follow_one(ranks):
    config = {"state": "host", "chunk_size": "2MiB"}
    assert_follows(sum(ranks(2).run(loss_curve, config)) / 2, loss_curve(config))
