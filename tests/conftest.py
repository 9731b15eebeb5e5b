import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import pytest

from tests.support.fork_client import run_forked
from tests.support.scenes import (
    make_class_map,
    save_classification_dataset,
    save_landcover_dataset,
    save_oracle,
)
from tests.support.servers import SftpServer, SmtpServer
from tests.support.tile_server import TileServer

ROOT = Path(__file__).parent.parent


@dataclass
class CommandResult:
    exit_status: int
    stdout: str
    stderr: str

    @property
    def features(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def objects(self):
        return [f["properties"] for f in self.features if "label" in f["properties"]]

    @property
    def metadata_records(self):
        return [f["properties"] for f in self.features if "label" not in f["properties"]]

    @property
    def boxes(self):
        return sorted(detection["box"] for detection in self.objects)

    @property
    def json(self):
        return json.loads(self.stdout)

    def has_message(self, *fragments):
        """Assert that stderr is one line, and return whether it contains all `fragments`."""
        assert len(self.stderr.splitlines()) == 1, self.stderr
        assert "unexpected" not in self.stderr
        return all(word in self.stderr for word in fragments)


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory, pytestconfig):
    """An empty cache for each pytest process, except for the traced ONNX graphs.

    Tracing them takes minutes, so all processes and later runs share them in pytest's
    cache. A change to `uavcv/nn` or to a library invalidates them.
    """
    directory = tmp_path_factory.mktemp("cache")
    (directory / "uavcv").mkdir()
    if pytest_cache := getattr(pytestconfig, "cache", None):
        (directory / "uavcv/graphs").symlink_to(pytest_cache.mkdir("graphs"))
    with pytest.MonkeyPatch.context() as patch:
        # Downloaded models stay in the user's cache.
        cache_home = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache_home}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory


@pytest.fixture(scope="session")
def environment(cache_directory):
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "tests" / "offline"),
        "HF_HOME": str(cache_directory / "huggingface"),
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def fork_environment(environment):
    """As `environment`, but `uavcv` on its PATH is a client of the servers in `fork_server.py`.

    It does not forward signals or resource limits, and sets variables only after the imports.
    """
    with TemporaryDirectory() as directory, ExitStack() as stack:  # Socket paths must be short.
        for name in ("base", "torch"):
            with socket.create_server(
                f"{directory}/{name}.fork", family=socket.AF_UNIX
            ) as listener:
                descriptor = listener.fileno()
                command = [
                    sys.executable,
                    ROOT / "tests/support/fork_server.py",
                    name,
                    str(descriptor),
                ]
                server = subprocess.Popen(command, env=environment, pass_fds=[descriptor])
            stack.callback(server.wait)
            stack.callback(server.kill)
        client = Path(directory, "uavcv")
        script = ROOT / "tests/support/fork_client.py"
        client.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{script}" "$@"\n')
        client.chmod(0o755)
        path = f"{directory}{os.pathsep}{environment['PATH']}"
        yield environment | {"PATH": path, "FORK_SERVERS": directory}


@pytest.fixture(scope="session")
def uavcv(environment, fork_environment):
    """Run a command line and check its exit status. With `variables`, it gets a new interpreter."""

    def run_command(command_line, stdin="", status=0, **variables):
        arguments = shlex.split(command_line)
        with (
            TemporaryFile() as stdin_file,
            TemporaryFile() as stdout_file,
            TemporaryFile() as stderr_file,
        ):
            stdin_file.write(stdin.encode())
            stdin_file.seek(0)
            if variables:
                streams = {"input": stdin.encode(), "stdout": stdout_file, "stderr": stderr_file}
                exit_status = subprocess.run(
                    ["uavcv", *arguments], env=environment | variables, timeout=300, **streams
                ).returncode
            else:
                descriptors = [file.fileno() for file in (stdin_file, stdout_file, stderr_file)]
                exit_status = run_forked(arguments, descriptors, fork_environment)
            stdout_file.seek(0)
            stderr_file.seek(0)
            result = CommandResult(
                exit_status, stdout_file.read().decode(), stderr_file.read().decode()
            )
        assert result.exit_status == status, result.stderr
        return result

    return run_command


@pytest.fixture
def tile_server():
    with TileServer() as server:
        yield server


@pytest.fixture
def sftp():
    with closing(SftpServer("server")) as server:
        yield server


@pytest.fixture
def smtp():
    with closing(SmtpServer()) as server:
        yield server


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    return save_oracle(tmp_path_factory.mktemp("models") / "oracle.onnx")


@pytest.fixture(scope="session")
def color_table(uavcv, tmp_path_factory):
    """The path of a color table for the classes in `scenes.CLASS_COLORS`."""
    root = save_landcover_dataset(
        tmp_path_factory.mktemp("land"), [make_class_map(240, 200, n) for n in range(3)]
    )
    uavcv(f"lct build {root} -o {root}/site.lct")
    return root / "site.lct"


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The directory of a tiny timm model whose random weights discriminate colors."""
    import timm
    import torch

    torch.manual_seed(0)
    network, directory = timm.create_model("test_resnet"), tmp_path_factory.mktemp("backbone")
    network.pretrained_cfg["input_size"] = (3, 64, 64)
    timm.models._hub.save_for_hf(network, directory, safe_serialization=True)
    return directory


@pytest.fixture(scope="session")
def classifier(uavcv, backbone, tmp_path_factory):
    """The path of a classifier of 40 px images for the classes in `scenes.CLASS_COLORS`."""
    root = save_classification_dataset(tmp_path_factory.mktemp("species"))
    uavcv(f"train classifier {root} --backbone {backbone} -o {root}/species.clf")
    return root / "species.clf"


@pytest.fixture(scope="session")
def upscaler(tmp_path_factory):
    """The path of a small super-resolution model with random weights and a small residual."""
    import torch
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("models") / "upscaler.pth"
    torch.save({"params": Compact(num_feat=8, num_conv=2).state_dict()}, path)
    return path


@pytest.fixture
def run_detect(uavcv, oracle):
    return lambda line, **options: uavcv(f"detect -m {oracle} {line}", **options)


@pytest.fixture(scope="session")
def shared_directory():
    if not (directory := ROOT.parent / "shared").is_dir():
        pytest.skip("needs the real data in ../shared")
    return directory
