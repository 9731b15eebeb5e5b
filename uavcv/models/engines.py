"""Inference engines: OpenVINO on CPUs, ONNX Runtime on CUDA, and NCNN for its own files."""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from uavcv.core.errors import (
    UavcvError,
    UsageError,
    describe_error,
    format_install_command,
    require_extra,
    warn,
)
from uavcv.core.jobs import is_distributed
from uavcv.core.runtime import is_process_configured
from uavcv.models.decoding import Float32Array

# OpenVINO's bindings deadlock if two threads pass them their first array concurrently: one holds a
# C++ static initialization guard and waits for the GIL, while the other does the reverse.
_BINDINGS_LOCK = threading.Lock()


# A graph compiled for a static shape runs 10% faster, but costs time and memory to compile. Further
# shapes share one dynamic graph.
_MAX_STATIC_SHAPE_COUNT = 2

Shape = tuple[int, ...]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# A convolution loads cuDNN as well as CUDA.
_PROBE_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }
"""


class Engine(Protocol):
    def warm_up(self, shape: Shape) -> None:
        """Prepare for batches of `shape`."""

    def run(self, batch: Float32Array) -> AbstractContextManager[Sequence[Float32Array]]:
        """Run an (image, row, column, RGB) batch. The outputs are valid only inside the context."""


def has_cuda_device() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0  # Fails where no device is visible.


def choose_device(requested_device: str) -> str:
    """Resolve `auto`, `cpu` or `cuda` to `cpu` or `cuda`."""
    if requested_device == "cpu" or is_distributed():
        return "cpu"
    if not has_cuda_device():
        if requested_device == "cuda":
            raise UavcvError("--device cuda: this machine has no CUDA device; use --device cpu")
        return "cpu"
    if requested_device == "cuda":
        require_extra("cuda", ("onnxruntime",), "--device cuda")
    if find_spec("onnxruntime") and CUDA in import_onnxruntime().get_available_providers():
        if not (reason := _probe_cuda()):
            return "cuda"
        message = f"CUDA failed to initialize ({reason}); install onnxruntime-gpu[cuda,cudnn]"
        if requested_device == "cuda":
            raise UavcvError(f"--device cuda: {message}, or use --device cpu")
        warn(f"using the CPU: {message}")
        return "cpu"
    if requested_device == "cuda":
        raise UsageError("--device cuda needs onnxruntime-gpu in place of onnxruntime")
    warn(f"using the CPU; the GPU needs the 'cuda' extra: {format_install_command('cuda')}")
    return "cpu"


@cache
def _probe_cuda() -> str | None:
    """Run a minimal graph on CUDA. Return the cause of the failure, or None on success."""
    from onnx.parser import parse_model  # Deferred: CPU inference needs no onnx.

    with redirect_stdout(sys.stderr):  # It prints its failures, and stdout carries the output.
        import_onnxruntime().preload_dlls()
    try:
        session = create_session(parse_model(_PROBE_GRAPH).SerializeToString(), CUDA)
        run_session(session, {"x": np.ones((1, 1, 1, 1), np.float32)})
    except RuntimeError as error:
        return describe_error(error)
    return None


def import_openvino() -> Any:
    # Importing OpenVINO sends a telemetry event, unless this package cannot be imported. The
    # unused model converter would take 0.2 s to import.
    for module_name in ("openvino_telemetry", "openvino.tools.ovc"):
        sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]
    import openvino

    return openvino


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


class OpenVinoEngine:
    """An OpenVINO engine. By default each job has a single-threaded stream, which is fastest."""

    def __init__(
        self,
        graph: bytes,
        jobs: int,
        force_float32: bool,
        stream_count: int | None = None,
        weights: bytes = b"",
    ) -> None:
        """Load `graph` as ONNX or, with `weights`, as channels-first OpenVINO IR."""
        self._core = import_openvino().Core()
        self._jobs = jobs
        self._force_float32 = force_float32
        self._stream_count = stream_count or jobs
        # Reading and compiling release the GIL, so images can be decoded concurrently.
        self._compiler = ThreadPoolExecutor(1)
        self._model = self._compiler.submit(self._read_model, graph, weights)
        self._requests: dict[Shape | None, Future[queue.SimpleQueue[Any]]] = {}

    def warm_up(self, shape: Shape) -> None:
        with _BINDINGS_LOCK:
            if len(self._requests) < _MAX_STATIC_SHAPE_COUNT and shape not in self._requests:
                self._requests[shape] = self._compiler.submit(self._compile, shape)

    def _read_model(self, graph: bytes, weights: bytes) -> Any:
        if not weights:
            return self._core.read_model(graph)
        preprocessor = import_openvino().preprocess.PrePostProcessor(
            self._core.read_model(graph, weights)
        )
        preprocessor.input().tensor().set_layout(import_openvino().Layout("NHWC"))
        preprocessor.input().model().set_layout(import_openvino().Layout("NCHW"))
        return preprocessor.build()

    def _compile(self, shape: Shape | None) -> queue.SimpleQueue[Any]:
        settings: dict[str, Any] = {
            "NUM_STREAMS": self._stream_count,
            "INFERENCE_NUM_THREADS": self._jobs,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        # By default OpenVINO uses bfloat16 on x86 CPUs that support it, and float16 on Arm.
        if self._force_float32 or "BF16" not in self._core.get_property(
            "CPU", "OPTIMIZATION_CAPABILITIES"
        ):
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        model = self._model.result().clone()
        if shape:
            model.reshape(list(shape))
        compiled = self._core.compile_model(model, "CPU", settings)
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(self._stream_count):
            requests.put(compiled.create_infer_request())
        return requests

    @contextmanager
    def run(self, batch: Float32Array) -> Iterator[Sequence[Float32Array]]:
        with _BINDINGS_LOCK:
            shape = batch.shape if batch.shape in self._requests else None
            if shape not in self._requests:
                self._requests[None] = self._compiler.submit(self._compile, None)
        requests = self._requests[shape].result()
        request = requests.get()
        try:
            with _BINDINGS_LOCK:
                request.start_async(batch, share_inputs=True)
            request.wait()
            with _BINDINGS_LOCK:
                outputs = [tensor.data for tensor in request.output_tensors]
            yield outputs
        finally:
            requests.put(request)


def create_session(graph: bytes, provider: str, force_float32: bool = False) -> Any:
    """Create an ONNX Runtime session that never falls back from `provider` to another."""
    runtime = import_onnxruntime()
    if is_process_configured():
        runtime.set_default_logger_severity(4)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # More would spin while the GPU works.
    options.log_severity_level = 4  # Errors are raised, so they need not be logged.
    # The exhaustive search takes seconds for each new input shape, and is not deterministic.
    cuda_options = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": int(not force_float32)}
    providers = [(provider, cuda_options if provider == CUDA else {})]
    with _as_runtime_error():
        session = runtime.InferenceSession(graph, options, providers, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"the libraries of {provider} cannot be loaded")
    return session


def run_session(session: Any, inputs: dict[str, Any]) -> list[Any]:
    with _as_runtime_error():
        return session.run(None, inputs)


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Convert ONNX Runtime's exceptions, whose only common base class is `Exception`."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(str(error)) from error


class OnnxRuntimeEngine:
    def __init__(self, graph: bytes, provider: str = CUDA, force_float32: bool = False) -> None:
        self._session = create_session(graph, provider, force_float32)
        self._input = self._session.get_inputs()[0]

    def warm_up(self, shape: Shape) -> None:
        return

    @contextmanager
    def run(self, batch: Float32Array) -> Iterator[Sequence[Float32Array]]:
        dtype = np.float16 if self._input.type == "tensor(float16)" else np.float32
        yield run_session(self._session, {self._input.name: batch.astype(dtype, copy=False)})


class NcnnEngine:
    def __init__(
        self, graph: bytes, weights: bytes, thread_count: int, force_float32: bool
    ) -> None:
        require_extra("edge", ("ncnn",), "running an NCNN model")
        import ncnn

        self._ncnn, self._net, self._weights = ncnn, ncnn.Net(), weights
        options = self._net.opt
        options.use_vulkan_compute, options.num_threads = False, thread_count
        options.use_fp16_storage = options.use_fp16_packed = (
            options.use_fp16_arithmetic
        ) = not force_float32
        if self._net.load_param_mem(graph.decode()):
            raise ValueError("it has layers that NCNN does not support")
        self._net.load_model_mem(self._weights)  # NCNN keeps pointers into this buffer.

    def warm_up(self, shape: Shape) -> None:
        return

    @contextmanager
    def run(self, batch: Float32Array) -> Iterator[Sequence[Float32Array]]:
        planes = np.ascontiguousarray(batch[0].transpose(2, 0, 1))
        with self._net.create_extractor() as extractor:
            extractor.input(self._net.input_names()[0], self._ncnn.Mat(planes).clone())
            outputs = [extractor.extract(name)[1] for name in sorted(self._net.output_names())]
            yield [np.array(output)[None] for output in outputs]


class _RemoteEngine:
    """A placeholder for the client process when cluster workers run the network."""

    def warm_up(self, shape: Shape) -> None:
        return

    def run(self, batch: Float32Array) -> AbstractContextManager[Sequence[Float32Array]]:
        raise RuntimeError("it is run by the cluster")


def create_engine(
    graph: bytes,
    on_cpu: bool,
    jobs: int,
    force_float32: bool,
    stream_count: int | None = None,
    weights: bytes = b"",
) -> Engine:
    """Create an engine. With `weights`, `graph` is OpenVINO IR or NCNN and runs on the CPU."""
    if is_distributed():
        return _RemoteEngine()
    if weights and not graph.startswith(b"<"):
        return NcnnEngine(graph, weights, jobs, force_float32)
    if on_cpu or weights:
        return OpenVinoEngine(graph, jobs, force_float32, stream_count, weights)
    return OnnxRuntimeEngine(graph, CUDA, force_float32=force_float32)
