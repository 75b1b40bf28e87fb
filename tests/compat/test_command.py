import subprocess
import sys

import pytest
from torch.distributed.run import parse_args

from overbrim.cli import main
from overbrim.compat.launcher import torchrun_arguments


def test_arguments_status_and_another_sitecustomize_get_through(compat, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their sitecustomize')\n")
    program = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    status, output = compat("python", "-c", program, "--help", "--", "-x", path=[tmp_path])
    assert status == 7
    assert output.count("their sitecustomize") == 2  # The command's process, then the program's.
    assert "['--help', '--', '-x'] False" in output


def test_without_the_command_a_real_colossalai_is_not_shadowed(project):
    result = subprocess.run(
        [sys.executable, "-c", "import colossalai"], cwd=project, capture_output=True, text=True
    )
    assert "the folder was imported" in result.stderr


def test_a_missing_program_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["compat", str(tmp_path / "absent")])
    assert "Cannot run" in capsys.readouterr().err


def test_colossalai_run_is_torchrun(tmp_path):
    (hosts := tmp_path / "hosts").write_bytes(b"\xef\xbb\xbflocalhost\r\n\r\n")
    flags = f"--nproc_per_node 4 --hostfile {hosts} --extra_launch_args max_restarts=2,tee=3"
    given = parse_args(
        torchrun_arguments(f"run {flags} train.py -m 7b --master_port 1 --n 2".split())
    )
    assert (given.nproc_per_node, given.master_port, given.max_restarts) == ("4", 29500, 2)
    assert (given.training_script, given.module) == ("train.py", False)
    assert given.training_script_args == ["-m", "7b", "--master_port", "1", "--n", "2"]


@pytest.mark.parametrize("flags", ["--host first,second", "--num_nodes 2", "--hostfile hosts"])
def test_colossalai_run_refuses_other_hosts(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("localhost\nsecond\n")
    with pytest.raises(SystemExit, match="2"):
        torchrun_arguments(f"run --nproc_per_node 1 {flags} train.py".split())
    assert "on this machine only" in capsys.readouterr().err


def test_colossalai_needs_no_installed_command(compat):
    status, output = compat("colossalai", "run", "train.py")
    assert status == 2 and "required: --nproc_per_node" in output
