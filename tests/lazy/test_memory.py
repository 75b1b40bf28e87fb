"""Peak resident memory, mapped pages included, stays near the largest tensor."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from overbrim.integrations.pretrained import from_pretrained
from overbrim.lazy import compute, lazy_init
from tests.lazy import architectures

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Above 32 MiB, so that malloc returns each tensor to the system when it is freed.
SIDE = 3072
TENSOR_BYTES = 4 * SIDE * SIDE


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextlib.contextmanager
def peak_below(tensors):
    with lazy_init():
        nn.Linear(2, 2)  # The first use imports a good deal of torch.
    Path("/proc/self/clear_refs").write_text("5")
    start = resident_bytes("VmRSS")
    yield
    assert resident_bytes("VmHWM") - start < tensors * TENSOR_BYTES


def test_construction_and_replay():
    with peak_below(0.5), lazy_init():
        model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(8)))
        norm = torch.stack([parameter.norm() for parameter in model.parameters()]).norm()
    with peak_below(1.5):
        for tensor in (*model.parameters(), norm):
            compute(tensor)


def test_constructor_that_reads_every_weight():
    with peak_below(5), lazy_init():
        model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(8)))
        for layer in model:
            layer.weight.data /= layer.weight.norm().item()
            layer.bias.data += float(layer.weight.detach().numpy().max())


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_loading(file, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": SIDE * SIDE // 1024}
    with lazy_init():
        model = architectures.build("LlamaForCausalLM", **sizes)
    state = {name: torch.ones(tensor.shape) for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=dict(state))
    if file.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(state, tmp_path / file)
    del state
    from_pretrained(tmp_path)
    with peak_below(1.5):
        for parameter in from_pretrained(tmp_path).parameters():
            assert compute(parameter).min() == 1
