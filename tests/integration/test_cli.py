"""The entry point's use of typer, and the package's declared dependencies."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.conftest import ROOT
from tests.support.scenes import make_scene, save_photo


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "test"]
    declared = {
        normalize_name(name) for names in (project["dependencies"], *extras) for name in names
    }
    distributions = packages_distributions() | {"onnxruntime": ["onnxruntime-gpu"]}
    for path in (ROOT / "uavcv").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [
            name.name for node in nodes if isinstance(node, ast.Import) for name in node.names
        ]
        packages = {module.partition(".")[0] for module in modules}
        for package in packages - {"uavcv", *sys.stdlib_module_names}:
            assert declared & {*map(normalize_name, distributions[package])}, f"{path}: {package}"


def test_wildcards_are_expanded_on_windows(environment):
    for name in ("a.png", "b.png"):
        save_photo(name, make_scene(8, 8, []))
    script = (
        "import os, types, typer.core, uavcv.cli\n"
        "typer.core.os = types.SimpleNamespace(**vars(os) | {'name': 'nt'})\n"
        "uavcv.cli.main()"
    )
    command = [sys.executable, "-c", script, "info", "*.png", "--json"]
    assert len(subprocess.check_output(command, env=environment).splitlines()) == 2


def test_help_and_usage_errors_show_no_python_internals(uavcv):
    assert "list[str]" not in uavcv("lct build --help").stdout + uavcv("info --help").stdout
    assert uavcv("detect a.png --device tpu", status=2).has_message(
        "'--device': 'tpu' is not one of"
    )


def test_hub_timeout_is_limited(uavcv, tile_server):
    """huggingface_hub raises OverflowError for a timeout of over 24 days."""
    save_photo("a.png", make_scene(8, 8, []))
    variables = {"HF_ENDPOINT": tile_server.url.partition("/{")[0], "no_proxy": "127.0.0.1"}
    line = "features a.png --backbone nobody/nothing -q -o a.npz"
    result = uavcv(line, status=1, HF_HUB_ETAG_TIMEOUT="1500000000", **variables)
    assert result.has_message("cannot be downloaded") and "timeout" not in result.stderr.lower()


def test_valid_options_do_not_import_pydantic(uavcv):
    save_photo("a.png", make_scene(8, 8, []))
    for line in (
        "filter --min-score 0.5 --label a --from geojson --images .",
        "tile a.png -j 2 -o b/",
    ):
        assert "pydantic" not in uavcv(line, stdin="", PYTHONPROFILEIMPORTTIME="1").stderr


@pytest.mark.parametrize("option", ["-j 0", "-j 1.5", "-j two", "--quality 101", "--format gif"])
def test_invalid_option_value_is_a_usage_error(uavcv, option):
    assert uavcv(f"tile a.png {option} -o b/", status=2).has_message("Invalid value for")
