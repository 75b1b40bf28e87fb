"""The grouped matmuls' Triton kernels where there is no GPU. ``tests/ops/experts`` has the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.metered import on_cpu


@on_cpu
@pytest.mark.parametrize("interpreted", "01")
def test_they_compile_for_hopper_and_give_the_right_values_when_interpreted(interpreted):
    """In a process of its own, since Triton reads its mode once."""
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "TRITON_INTERPRET": interpreted}
    command = [sys.executable, "-m", "tests.kernels.routed_without_gpu"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=root, env=environment)
    assert ended.stdout == "passed\n", ended.stderr
