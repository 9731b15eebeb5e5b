"""Write a copy of the source that runs on Python 3.12, for GPU hosts that have no newer version.

Usage: backport.py OUTPUT_DIRECTORY [SOURCE_DIRECTORY...]

Run it with the project's Python. On the host, add OUTPUT_DIRECTORY to PYTHONPATH and
OUTPUT_DIRECTORY/bin to PATH. The default source directories are uavcv, benchmarks and tests.
"""

import ast
import builtins
import shutil
import sys
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_IGNORED = shutil.ignore_patterns("__pycache__", "work")
_LAUNCHER = '#!/bin/sh\nexec python3 -m uavcv "$@"\n'
# The keyword argument that each function gained after Python 3.12.
_NEW_KEYWORDS = {"batched": "strict", "map": "strict", "signature": "annotation_format"}
# Standard-library functions that Python 3.12 lacks. They are prepended to the package.
_SHIMS = """
import copy, os
if not hasattr(os, "process_cpu_count"):
    import dataclasses, pathlib, shutil
    pathlib.Path.copy = shutil.copyfile
    os.process_cpu_count = lambda: len(os.sched_getaffinity(0))
    copy.replace = lambda value, **changes: (
        value._replace(**changes) if isinstance(value, tuple)
        else dataclasses.replace(value, **changes)
    )
"""


def _get_bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level statement binds unconditionally."""
    match statement:
        case ast.Import() | ast.ImportFrom():
            return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        case ast.ClassDef() | ast.FunctionDef():
            return {statement.name}
        case ast.Assign() | ast.AnnAssign() | ast.TypeAlias():
            return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return set()


def _quote_forward_references(module: ast.Module) -> None:
    """Quote each annotation that Python 3.12 would evaluate before its names are bound."""
    bound_names = set(dir(builtins))

    def quote_annotation(annotation: ast.expr) -> ast.expr:
        match annotation:
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple(elements)):
                elements[0] = quote_annotation(elements[0])  # The metadata is read at run time.
                return annotation
        names = {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)}
        return annotation if names <= bound_names else ast.Constant(ast.unparse(annotation))

    for statement in module.body:
        for node, field in product(list(ast.walk(statement)), ("annotation", "returns")):
            if annotation := getattr(node, field, None):
                setattr(node, field, quote_annotation(annotation))
        bound_names |= _get_bound_names(statement)


def convert_source(source: str, prelude: str = "") -> str:
    """Return `source` in Python 3.12 syntax, with `prelude` inserted after its docstring."""
    module = ast.parse(source)
    module.body = [node for node in module.body if getattr(node, "module", "") != "annotationlib"]
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and (name := _NEW_KEYWORDS.get(ast.unparse(node.func))):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != name]
    _quote_forward_references(module)
    index = int(ast.get_docstring(module) is not None)
    module.body[index:index] = ast.parse(prelude).body
    converted = ast.unparse(module)  # Restores the parentheses in `except A, B`.
    ast.parse(converted, feature_version=(3, 12))
    return converted


def write_copy(output_directory: Path, source_directories: list[Path]) -> None:
    for source_directory in source_directories:
        target_directory = output_directory / source_directory.name
        shutil.copytree(source_directory, target_directory, ignore=_IGNORED, dirs_exist_ok=True)
        for source_path in source_directory.rglob("*.py"):
            target_path = target_directory / source_path.relative_to(source_directory)
            prelude = _SHIMS if source_path == ROOT / "uavcv/__init__.py" else ""
            if target_path.exists():
                target_path.write_text(convert_source(source_path.read_text(), prelude))
    launcher_path = output_directory / "bin/uavcv"
    launcher_path.parent.mkdir(exist_ok=True)
    launcher_path.write_text(_LAUNCHER)
    launcher_path.chmod(0o755)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    names = sys.argv[2:] or ["uavcv", "benchmarks", "tests"]
    write_copy(Path(sys.argv[1]), [ROOT / name for name in names])
