from dataclasses import dataclass

import pytest

from overbrim.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, *words):
        assert self.status == 1, self.out + self.err
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """``command(*arguments)`` runs ``overbrim`` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # For children: more only slow a tiny model.

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run
