"""The Triton kernels of linear attention and of experts, where there is no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.metered import on_cpu


@on_cpu
@pytest.mark.parametrize("interpreted", "01")
@pytest.mark.parametrize("kernels", ["recurrence", "routed"])
def test_they_compile_for_hopper_and_are_right_when_interpreted(kernels, interpreted):
    """In a process of its own, since Triton reads its mode once."""
    triton = pytest.importorskip("triton")
    if interpreted == "1" and triton.__version__.startswith("3.6"):
        pytest.skip("its interpreter cannot take a loop's bound from an argument under NumPy 2.4")
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "TRITON_INTERPRET": interpreted}
    command = [sys.executable, "-m", f"tests.kernels.{kernels}_without_gpu"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=root, env=environment)
    assert ended.stdout == "passed\n", ended.stderr
