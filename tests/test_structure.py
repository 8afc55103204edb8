import ast
import subprocess
import sys
from collections import Counter

import pytest

from calibserve import calibrators
from calibserve.models.architectures import ARCHITECTURES
from calibserve.service.cli import main as cli
from support import ROOT


@pytest.mark.parametrize("package", ["calibrators", "models"])
def test_a_library_imports_nothing_beside_or_above_it(package):
    outside = ("calibserve", "fastapi", "starlette", "sqlalchemy", "prometheus_client")
    for path in (ROOT / package).rglob("*.py"):
        depth = len(path.relative_to(ROOT / package).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth, path
                assert node.level or not node.module.startswith(outside), path
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith(outside) for alias in node.names), path


def test_no_two_public_classes_share_a_name():
    paths = [path for package in ("calibrators", "models", "service") for path in (ROOT / package).rglob("*.py")]
    nodes = [node for path in paths for node in ast.parse(path.read_text(encoding="utf-8")).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_help_does_not_import_torch():
    code = "import sys; from calibserve.service.cli import main; main.build_parser(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_command_lines_choices_are_the_librarys():
    assert cli._METHODS == calibrators.METHODS
    assert tuple(ARCHITECTURES) == cli._ARCHITECTURES


def test_every_export_is_documented():
    manual = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    assert [name for name in calibrators.__all__ if f"`{name}" not in manual or not hasattr(calibrators, name)] == []
