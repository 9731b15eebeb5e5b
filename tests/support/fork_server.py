"""Runs uavcv's entry point in a new fork for each request, with its libraries already imported.

Importing them takes longer than most tests do. Usage: fork_server.py base|torch SOCKET_DESCRIPTOR
"""

import gc
import logging
import marshal
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

BASE_MODULES = (
    *("apprise", "av", "cv2", "fsspec", "jinja2", "matplotlib.figure", "onnx", "pyogrio.raw"),
    *("pyproj", "rasterio.features", "rawpy", "requests", "rich.cells", "scipy.optimize"),
    *("matplotlib.backends.backend_agg", "scipy.sparse.csgraph", "scipy.spatial", "yaml"),
    "typer._adapters",
)
TORCH_MODULES = (
    *("uavcv.training.trainer", "uavcv.nn.backbones", "sklearn.svm", "spandrel"),
    *("torch._dynamo", "torch.onnx", "onnxscript.function_libs.torch_lib.ops"),
)
TIMEOUT_S = 300


def import_libraries(with_torch):
    import_module("uavcv.core.runtime").configure_process()
    import_module("uavcv.models.engines").import_openvino()
    package = Path(import_module("uavcv").__file__).parent
    for path in sorted(package.glob("*/**/[!_]*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        if parts[1] not in ("nn", "training") and parts[-1] not in ("cluster", "torch_estimators"):
            import_module(".".join(parts))
    for name in BASE_MODULES + (TORCH_MODULES if with_torch else ()):
        import_module(name)
    import_module("uavcv.cli")
    if with_torch:
        warm_up_exporter()
    gc.freeze()


def warm_up_exporter():
    """Load what the ONNX exporter imports and builds on first use, which takes seconds."""
    import torch

    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 2), torch.nn.SiLU()).eval()
    options = {"dynamic_shapes": [{2: "height", 3: "width"}], "verbose": False}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.onnx.export(module, (torch.zeros(1, 3, 8, 12),), **options)


def run_request(connection, initial_environment):
    """Run one command in a child process, and reply with its exit status."""
    descriptors = socket.recv_fds(connection, 1, 3)[1]
    arguments, directory, environment = marshal.loads(connection.makefile("rb").read())
    if not (child := os.fork()):
        connection.close()
        os.chdir(directory)
        os.environ.update(environment.items() - initial_environment.items())
        for target, descriptor in enumerate(descriptors):
            os.dup2(descriptor, target)
            os.close(descriptor)
        sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
        sys.argv = ["uavcv", *arguments]
        signal.alarm(TIMEOUT_S)
        import_module("uavcv.cli").main()
    for descriptor in descriptors:
        os.close(descriptor)
    connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def serve_forever(listener, with_torch):
    initial_environment = dict(os.environ)
    select.select([listener], [], [])  # A run of a few tests may never use this server.
    import_libraries(with_torch)
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    run_request(connection, initial_environment)
                except Exception:  # With --debug, the command itself ends here.
                    traceback.print_exc()
                finally:
                    os._exit(1)
        reap_children()


def reap_children():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    serve_forever(socket.socket(fileno=int(sys.argv[2])), sys.argv[1] == "torch")
