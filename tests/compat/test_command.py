import subprocess
import sys

import pytest

from overbrim.cli import main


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
