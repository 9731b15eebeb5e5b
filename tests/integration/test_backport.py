"""The copy of the source for GPU hosts that have only Python 3.12."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The standard-library modules that are new since Python 3.12.
NEW_MODULES = ("annotationlib", "compression", "concurrent.interpreters", "string.templatelib")


def test_backported_command_has_same_help_without_new_modules_or_keywords(tmp_path):
    subprocess.run([sys.executable, ROOT / "benchmarks/backport.py", tmp_path, "uavcv"], check=True)
    statements = tuple(f"{verb} {name}" for verb in ("import", "from") for name in NEW_MODULES)
    for path in tmp_path.rglob("*.py"):
        lines = map(str.strip, path.read_text().splitlines())
        assert not [line for line in lines if line.startswith(statements)], path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("map", "batched")):
                assert "strict" not in [keyword.arg for keyword in node.keywords], path
    original, backported = (
        subprocess.check_output([sys.executable, "-m", "uavcv", "detect", "--help"], cwd=directory)
        for directory in (ROOT, tmp_path)
    )
    assert backported == original
