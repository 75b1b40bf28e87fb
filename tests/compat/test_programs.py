"""Programs in ColossalAI's words, run through the command. One launch serves many checks."""

import ast
import sys
from pathlib import Path

import pytest

from tests.support.ranks import unused_port

pytestmark = pytest.mark.any_device

PROGRAMS = Path(__file__).parent / "programs"
BY_RANKS = {
    2: [
        "basics",
        "gemini",
        "legacy_zero",
        "booster",
        "applications",
        "booster_names",
        "booster_files",
        "no_sync",
    ],
    4: ["mesh"],
}


def functions(module, prefix):
    tree = ast.parse((PROGRAMS / f"{module}.py").read_text())
    names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return [name for name in names if name.startswith(prefix)]


CHECKS = [
    (count, f"{module}.{name}")
    for count, modules in BY_RANKS.items()
    for module in modules
    for name in functions(module, "check_")
]


@pytest.fixture(scope="session")
def spawned(compat):
    outcomes = {}

    def run(count):
        if count not in outcomes:
            outcomes[count] = None  # It stays if the launch times out, which is not tried again.
            program = sys.executable, "-m", "tests.compat.programs.run"
            outcomes[count] = compat(*program, count, *BY_RANKS[count])
        return outcomes[count] or pytest.fail("This launch did not end in an earlier test.")

    return run


@pytest.fixture(scope="session")
def under_pytest(compat):
    program = PROGRAMS / "single_process.py"
    return compat(sys.executable, "-m", "pytest", "-rA", "-p", "no:cacheprovider", program)


@pytest.mark.parametrize(("count", "check"), CHECKS)
def test_spawned(spawned, count, check):
    _, output = spawned(count)
    assert output.count(f"passed {check}\n") == count, output


@pytest.mark.parametrize("count", BY_RANKS)
def test_the_ranks_exit_cleanly(spawned, count):
    status, output = spawned(count)
    assert status == 0, output


@pytest.mark.parametrize("name", functions("single_process", "test_"))
def test_under_pytest(under_pytest, name):
    _, output = under_pytest
    summary = output.partition("short test summary info")[2]  # Warnings name tests too.
    lines = [line for line in summary.splitlines() if f"::{name}" in line]
    assert lines and all(line.startswith("PASSED") for line in lines), output


def test_booster_resumes_in_new_processes_from_a_launch_script(spawned, compat):
    spawned(2)  # It leaves the checkpoint, and the weights that training on must reach.
    launch = f"colossalai run --nproc_per_node 2 --master_port {unused_port()}"
    status, output = compat("sh", "-c", f"{launch} -m tests.compat.programs.booster --n 'a b'")
    assert status == 0 and output.count("resumed exactly") == 2, output
    assert output.count("['--n', 'a b']") == 2
