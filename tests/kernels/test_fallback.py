"""The kernels in torch's own operators, and when they are chosen."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from overbrim import kernels
from overbrim.kernels import fallback, host
from overbrim.kernels.coefficients import adam_coefficients
from overbrim.kernels.split import join, split
from tests.kernels import coded

pytestmark = pytest.mark.any_device
WHERE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("lead", "is_coded"), [(0, False), (0, True), (1, True), (100, True)])
@pytest.mark.parametrize("slice_numel", [512, 1 << 20])
def test_adam_gives_the_host_kernels_bits(monkeypatch, dtype, lead, is_coded, slice_numel):
    monkeypatch.setattr(fallback, "_SLICE_NUMEL", slice_numel)
    coded.assert_same(
        coded.run(fallback.adam, dtype, lead, WHERE, is_coded),
        coded.run(host.adam, dtype, lead, "cpu", is_coded),
    )


@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("grad_dtype", DTYPES)
def test_gradients_of_either_dtype_with_coupled_decay(weight_dtype, grad_dtype):
    group = torch.optim.Adam([torch.zeros(1)], weight_decay=0.1, maximize=True).param_groups[0]
    theirs = torch.zeros(3, coded.NUMEL)
    theirs[0].normal_(generator=torch.Generator().manual_seed(0))
    master, *moments = theirs.to(WHERE, copy=True)
    weights, rest = split(master) if weight_dtype == torch.bfloat16 else (master, None)
    for step, grad in enumerate(coded.gradients().to(grad_dtype), 1):
        coefficients, given = adam_coefficients(group, step, 0.3), grad.to(WHERE, copy=True)
        host.adam(theirs[0], None, grad.float(), *theirs[1:], coefficients)
        fallback.adam(weights, rest, given, *moments, coefficients)
        coded.assert_same(given.cpu(), grad)
    master = weights if rest is None else join(weights, rest)
    coded.assert_same(torch.stack([master, *moments]).cpu(), theirs)


@pytest.mark.parametrize("numel", [0, 2, 5000])
def test_fingerprint_is_the_host_kernels(monkeypatch, numel):
    monkeypatch.setattr(fallback, "_SLICE_NUMEL", 512)
    values = torch.randn(numel).bfloat16()
    for start in (0, 77):
        assert fallback.fingerprint(values.to(WHERE), start).cpu() == host.fingerprint(
            values, start
        )


def hide_triton(monkeypatch):
    monkeypatch.delattr(kernels, "gpu", raising=False)
    monkeypatch.delitem(sys.modules, "overbrim.kernels.gpu", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)


def hide_compilers(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")


def break_the_build(monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(
        "overbrim.kernels.gpu.fingerprint", lambda _: subprocess.check_call("false")
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (hide_triton, "pip install triton"),
        (hide_compilers, "no 'gcc' or 'clang'"),
        (break_the_build, "Python's headers.*CalledProcessError"),
    ],
)
def test_one_warning_and_doctor_name_the_cause(monkeypatch, request, spoil, words):
    from overbrim.cli.doctor import _kernels

    spoil(monkeypatch)
    kernels._gpu_kernels.cache_clear()
    request.addfinalizer(kernels._gpu_kernels.cache_clear)
    on_gpu = SimpleNamespace(is_cuda=True, device=torch.device(WHERE))
    with pytest.warns(UserWarning, match=words) as caught:
        assert kernels.kernels_for(on_gpu) is kernels.kernels_for(on_gpu) is fallback
    [warning] = [str(each.message) for each in caught if "Triton" in str(each.message)]
    operators, cause = _kernels(on_gpu.device).split(". ", 1)
    assert "torch's own operators" in operators and warning.endswith(cause)


@pytest.mark.gpu
def test_training_without_a_compiler_gives_tritons_weights(tmp_path):
    """``false`` stands for a compiler that fails, as one does without Python's headers."""
    root = Path(__file__).parents[2]

    def run(module, *arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(root / "src")} | variables
        command = [sys.executable, "-m", module, *arguments]
        ended = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    program, empty = "tests.kernels.training", {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    warned, weights = run(program).split()
    assert warned == "0"
    for compiler in (str(tmp_path / "absent"), "false"):
        assert run(program, CC=compiler, **empty).split() == ["1", weights]
    assert "torch's own operators" in run("overbrim", "doctor", CC="false", COLUMNS="200", **empty)
