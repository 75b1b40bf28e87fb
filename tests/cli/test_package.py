import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import overbrim


def test_the_module_runs_without_any_extra():
    script = (
        "import runpy, sys\n"
        "extras = 'transformers', 'datasets', 'pyarrow', 'peft', 'tensorboard', 'lightning'\n"
        "sys.modules.update(dict.fromkeys(extras))\n"
        "runpy.run_module('overbrim', run_name='__main__')"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(overbrim.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", script, "--version"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"overbrim {overbrim.__version__}\n"), done.stderr


def test_the_command_starts_without_the_slow_imports():
    script = "import sys, overbrim.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in loaded and not {"torch._dynamo", "transformers", "triton"} & {*loaded}


@pytest.mark.any_device
def test_doctor_prints_devices_budgets_and_rates(command):
    outcome = command("doctor")
    assert outcome.status == 0, outcome.out
    assert re.search(r"host_memory +[\d.]+ [MGT]iB", outcome.out) and "device_memory" in outcome.out
    assert float(re.search(r"AdamW update +([\d.]+) GB/s", outcome.out)[1]) > 0
    assert ("PCIe, both ways" in outcome.out) == torch.cuda.is_available()


def test_doctor_goes_on_after_a_failure_and_reports_it(command, monkeypatch):
    def broken():
        raise RuntimeError("no [compiler]")

    monkeypatch.setattr(sys.modules["overbrim.cli.doctor"], "host_update_bytes_per_second", broken)
    outcome = command("doctor")
    outcome.assert_refused("Host")
    assert re.search(r"no \[compiler\]\nGPU", outcome.out)
