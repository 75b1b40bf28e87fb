"""A 1.1B Llama under real caps on a GPU, with default settings and demanding batches."""

import gc

import pytest
import torch

import overbrim
from tests.support.models import llama

pytestmark = pytest.mark.gpu


@pytest.fixture
def cap(request):
    gc.collect()
    torch.cuda.empty_cache()
    nbytes = request.param << 30
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / total))
    yield nbytes
    torch.cuda.set_per_process_memory_fraction(1.0)


def prepared(cap, trained="weight"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    with overbrim.lazy_init(), torch.device("cuda"):
        model = llama(**sizes, num_attention_heads=32, num_key_value_heads=4, vocab_size=32000)
    for name, param in model.named_parameters():
        param.requires_grad_(trained in name)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    return overbrim.prepare(model, optimizer, overbrim.Config(device_memory=cap))


@pytest.mark.parametrize("cap", [8, 12, 16, 24, 40], indirect=True, ids="{}GiB".format)
def test_growing_sequences_never_run_out_of_memory(cap):
    model, optimizer = prepared(cap)
    text, losses = torch.randint(32000, (1, 1024), device="cuda"), []
    for repeats in (1, 1, 1, 4, 4, 4, 1):
        ids = text.repeat(1, repeats)
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(output.loss.item())
        print(f"{ids.numel()} tokens: loss {losses[-1]:.3f}, {overbrim.stats(model)}")
    assert losses[-1] < losses[2] < losses[0]


@pytest.mark.parametrize("cap", [8], indirect=True, ids="{}GiB".format)
@pytest.mark.parametrize("trained", ["weight", "v_proj"])
def test_a_first_batch_may_take_most_of_the_gpu(cap, trained):
    model, optimizer = prepared(cap, trained)
    ids, losses = torch.randint(32000, (1, 4096), device="cuda").repeat(8, 1), []
    for _ in range(3):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"loss {losses[-1]:.3f}, {overbrim.stats(model)}")
    assert losses[2] < losses[1] < losses[0]
