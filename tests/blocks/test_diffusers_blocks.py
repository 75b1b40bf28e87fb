import warnings

import peft
import pytest

from tests.support.image_models import tiny_flux, tiny_flux_batch
from tests.support.small_sizes import counting_graphs
from tests.support.training import STREAMED, Loop, check
from tests.support.training_cases import Case, device

pytestmark = pytest.mark.any_device


def lora_flux():
    model = tiny_flux(num_layers=3, num_single_layers=3).requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    return model


def test_flux_has_one_graph_for_each_kind_of_block_and_trains_as_eager_code():
    batch = {name: tensor.to(device()) for name, tensor in tiny_flux_batch(8).items()}
    case = Case("", "", lora_flux, lambda model, *_: model(**batch).sample.square().mean())
    with counting_graphs() as graphs, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be compiled")
        check(case, STREAMED | {"compile": True, "activations": "recompute"}, Loop(steps=2))
    assert len(graphs) == 3  # The first block's inputs need no gradient, so it has its own.
