"""The rules of the source tree that import-linter's layers leave out."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import overbrim

SOURCE = Path(overbrim.__file__).parent
TESTS = Path(__file__).parent


def lines_matching(pattern, *, outside):
    return [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / outside)
        for line in path.read_text().splitlines()
        if re.search(pattern, line) and "import " not in line
    ]


def test_no_files_import_each_other_in_a_circle():
    graph = pytest.importorskip("grimp").build_graph("overbrim", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_few_places_reach_through_the_engine():
    assert len(found := lines_matching(r"\bengine\.\w+\.\w+", outside="engine")) <= 5, found


def test_private_torch_modules_are_named_in_one_package():
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if "torch_private" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and re.match(r"(from |import )?(torch|nn|Tensor)\b[\w. ]*[. ]_[a-zA-Z]", ast.unparse(node))
    ]
    assert not found


def test_test_folders_mirror_the_source_packages():
    """Folders of support code, programs and data hold no test files, and so are exempt."""
    packages = {path.parent.relative_to(SOURCE) for path in SOURCE.rglob("__init__.py")}
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert folders - packages == {Path("release")}
    assert {package for package in packages if len(package.parts) == 1} <= folders
