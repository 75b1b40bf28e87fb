import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROMISED_MIB = 1024
# A whole copy of the larger model (300 MiB in bf16) could hide in the promise, but not in this.
RISE_MIB = 192


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_stage_makes_a_second_copy_at_either_size(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "tests.checkpoints.measuring", tmp_path, "1", "12"]
    environment, root = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    small, large = map(json.loads, ended.stdout.splitlines())
    assert large["parameters"] >= 10 * small["parameters"]
    for report in (small, large):
        limit_mib = report["plan_mib"] + report["largest_mib"] + PROMISED_MIB
        for name, stage in report["stages"].items():
            assert stage["peak_mib"] <= limit_mib, (name, report)
            assert "prepare" in name or stage["rise_mib"] <= RISE_MIB, (name, report)
