import copy

import peft
import pytest
import torch

from tests.support import models
from tests.support.training import STREAMED, adamw, prepare

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*cannot be compiled")]


@pytest.mark.parametrize(
    ("options", "lora"),
    [({"compile": False}, True), (STREAMED | {"compile": True, "activations": "recompute"}, False)],
)
def test_gradients_are_near_bf16s_and_not_the_same(options, lora):
    torch.manual_seed(0)
    exact = models.llama(hidden_size=1024, intermediate_size=2048, num_attention_heads=8)
    if lora:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        exact = peft.get_peft_model(exact, config)
    lossy, ids = copy.deepcopy(exact), models.tokens(torch.Generator().manual_seed(0), 37)
    prepare(exact, adamw(exact), precision="bf16")
    prepare(lossy, adamw(lossy), precision="bf16", fp8=True, **options)
    grads = []
    for model in exact, lossy:
        model(input_ids=ids, labels=ids).loss.backward()
        trained = (p for p in model.parameters() if p.requires_grad)
        grads.append(torch.cat([p.grad.float().flatten() for p in trained]))
    assert 0.01 < (grads[1] - grads[0]).norm() / grads[0].norm() < 0.25
