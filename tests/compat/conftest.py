import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECONDS = 500


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A user's folder: an op hook of its own, inside a ``colossalai`` that must never run."""
    folder = tmp_path_factory.mktemp("project")
    hooks = folder / "colossalai/engine/ophooks"
    hooks.mkdir(parents=True)
    for trap in ("__init__.py", "engine/ophooks/__init__.py", "engine/ophooks/_base_ophook.py"):
        (folder / "colossalai" / trap).write_text("raise SystemExit('the folder was imported')\n")
    shutil.copy(Path(__file__).parent / "programs/own_hook.py", hooks)
    return folder


@pytest.fixture(scope="session")
def compat(project):
    """Run ``overbrim compat ...`` in that folder, and return the exit status and the output."""

    def run(*command, path=()):
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = os.pathsep.join(map(str, [ROOT / "src", ROOT, *path, *inherited]))
        process = subprocess.Popen(
            [sys.executable, "-m", "overbrim", "compat", *map(str, command)],
            cwd=project,
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"Killed after {SECONDS} s. It had printed:\n{process.communicate()[0]}")
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # The ranks that it spawned, too.
            raise
        return process.returncode, output

    return run
