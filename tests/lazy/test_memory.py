"""Peak resident memory, mapped pages included, stays near the largest tensor."""

import contextlib
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from overbrim.integrations.pretrained import from_pretrained
from overbrim.lazy import compute, lazy_init
from tests.checkpoints.measuring import status_bytes
from tests.lazy import architectures
from tests.support.ranks import forking_context

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Above 32 MiB, so that malloc returns each tensor to the system when it is freed.
SIDE = 3072
TENSOR_BYTES = 4 * SIDE * SIDE


def in_new_process(function, *args):
    """Earlier tests leave holes in the heap, where a freed tensor would stay resident."""
    with ProcessPoolExecutor(1, forking_context()) as pool:
        pool.submit(function, *args).result()


@contextlib.contextmanager
def peak_below(tensors):
    with lazy_init():
        nn.Linear(2, 2)  # The first use imports a good deal of torch.
    Path("/proc/self/clear_refs").write_text("5")
    start = status_bytes("VmRSS")
    yield
    rise = (status_bytes("VmHWM") - start) / TENSOR_BYTES
    assert rise < tensors, f"The peak rose by {rise:.2f} tensors."


def construct_and_replay():
    with peak_below(0.5), lazy_init():
        model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(8)))
        norm = torch.stack([parameter.norm() for parameter in model.parameters()]).norm()
    with peak_below(1.5):
        for tensor in (*model.parameters(), norm):
            compute(tensor)


def read_every_weight_while_constructing():
    with peak_below(5), lazy_init():
        model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(8)))
        for layer in model:
            layer.weight.data /= layer.weight.norm().item()
            layer.bias.data += float(layer.weight.detach().numpy().max())


def load(file, folder):
    sizes = {"hidden_size": 1024, "intermediate_size": SIDE * SIDE // 1024}
    with lazy_init():
        model = architectures.build("LlamaForCausalLM", **sizes)
    state = {name: torch.ones(tensor.shape) for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=dict(state))
    if file.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(state, folder / file)
    del state
    from_pretrained(folder)
    with peak_below(1.5):
        for parameter in from_pretrained(folder).parameters():
            assert compute(parameter).min() == 1


def test_construction_and_replay():
    in_new_process(construct_and_replay)


def test_constructor_that_reads_every_weight():
    in_new_process(read_every_weight_while_constructing)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_loading(file, tmp_path):
    in_new_process(load, file, tmp_path)
