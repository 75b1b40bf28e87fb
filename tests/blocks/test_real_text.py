"""The default run and fp8 against eager bf16, on the text of Python's documentation."""

from pydoc_data.topics import topics

import pytest
import torch

import overbrim
from tests.support.models import llama
from tests.support.small_sizes import counting_fused_losses, counting_graphs

STEPS, ROWS, LENGTH, RATE = 200, 32, 256, 2e-4


def held_out_loss(config):
    """With no config, train the stock model under autocast."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH).cuda()
    held = torch.arange(len(rows)) % 16 == 0
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
    model = llama(**sizes, num_attention_heads=8, num_key_value_heads=8, vocab_size=8192).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    if config is not None:
        overbrim.prepare(model, optimizer, config)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 20, 1 - n / STEPS))
    generator, trained = torch.Generator().manual_seed(1), rows[~held]

    def loss(ids):
        with torch.autocast("cuda", torch.bfloat16, enabled=config is None):
            return model(input_ids=ids, labels=ids).loss

    for _ in range(STEPS):
        loss(trained[torch.randint(len(trained), (ROWS,), generator=generator)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return loss(rows[held]).item()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*cannot be compiled")
@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.005), (True, 0.02)])
def test_it_ends_at_the_eager_runs_loss(fp8, tolerance):
    with counting_graphs(generate_code=True) as graphs, counting_fused_losses() as fused:
        ours = held_out_loss(overbrim.Config(fp8=fp8))
    assert len(graphs) == 2 and fused.call_count > STEPS  # Evaluation has a graph of its own.
    eager = held_out_loss(None)
    print(f"held-out loss: {ours:.4f}, and {eager:.4f} eagerly")
    assert ours == pytest.approx(eager, rel=tolerance)
