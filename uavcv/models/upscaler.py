"""Super-resolution networks, converted to ONNX once and cached by digest."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from uavcv.core.archive import check_checkpoint, load_graph, save_graph
from uavcv.core.cache import download_weights, get_cache_directory, hash_file, load_or_compute
from uavcv.core.errors import UavcvError, describe_error, require_extra, wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.models.decoding import Float32Array
from uavcv.models.engines import Engine, choose_device, create_engine

RELEASES_URL = "https://github.com/xinntao/Real-ESRGAN/releases/download"
PUBLISHED_WEIGHTS = {
    "x4plus": "v0.1.0/RealESRGAN_x4plus.pth",
    "esrgan": "v0.1.1/ESRGAN_SRx4_DF2KOST_official-ff704c30.pth",
    "general": "v0.2.5.0/realesr-general-x4v3.pth",
}
DEFAULT_UPSCALER, PAPER_UPSCALER = "x4plus", "esrgan"
_VERSION = 2  # Increment when the conversion changes.
_CACHE_NAME = f"upscalers-{_VERSION}"
_SIZE_MULTIPLE = 4


@dataclass(frozen=True)
class UpscalerWeights:
    name: str
    """An absolute file path, or a key of `PUBLISHED_WEIGHTS`."""
    digest: str
    factor: int
    graph: bytes

    @classmethod
    def open(cls, name: str) -> Self:
        if name in PUBLISHED_WEIGHTS and not Path(name).is_file():
            path = download_weights(
                f"{RELEASES_URL}/{PUBLISHED_WEIGHTS[name]}", "pass a file with --weights"
            )
        else:
            path, name = Path(name), str(Path(name).absolute())
        with wrap_read_errors(path, "weights"):
            file_digest = hash_file(path)
            graph, metadata = load_or_compute(
                get_cache_directory(_CACHE_NAME) / f"{file_digest}.npz",
                lambda: _convert_weights(path),
                lambda cache_path: load_graph(cache_path, _VERSION),
                lambda cache_path, entry: save_graph(cache_path, _VERSION, entry[0], **entry[1]),
            )
        return register_worker_factory(
            cls(name, file_digest, metadata["factor"], graph), cls.open, name
        )

    @property
    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "digest": self.digest, "factor": self.factor}


class Upscaler:
    def __init__(
        self,
        weights: UpscalerWeights,
        device: str = "auto",
        jobs: int = 1,
        force_float32: bool = False,
    ) -> None:
        """Compile `weights` for `device`. `force_float32` disables reduced precision."""
        self.name = weights.name
        self.digest = weights.digest
        self.factor = weights.factor
        self._lock = threading.Lock()
        self._force_float32 = force_float32
        graph = weights.graph
        with wrap_read_errors(self.name, "weights"):
            on_cpu = choose_device(device) == "cpu"
            # A single stream on all cores keeps the feature maps in the CPU cache.
            self._engine: Engine = create_engine(graph, on_cpu, jobs, force_float32, stream_count=1)
        register_worker_factory(self, Upscaler, weights, device, jobs, force_float32)

    def __repr__(self) -> str:
        return f"Upscaler({self.digest}, exact={self._force_float32})"

    def __call__(self, rgb: Float32Array) -> Float32Array:
        """Return (row, column, RGB) in [0, 1], upscaled by `factor`."""
        rows, columns = rgb.shape[:2]
        multiple = max(1, _SIZE_MULTIPLE // self.factor)  # Smaller factors use pixel unshuffle.
        batch = np.pad(rgb, ((0, -rows % multiple), (0, -columns % multiple), (0, 0)), "edge")[None]
        self._engine.warm_up(batch.shape)
        try:
            with self._lock, self._engine.run(batch) as outputs:
                return outputs[0][0, : rows * self.factor, : columns * self.factor].copy()
        except (RuntimeError, ValueError) as error:
            raise UavcvError(f"{self.name}: cannot be run: {describe_error(error)}") from error


def _convert_weights(path: Path) -> tuple[bytes, dict[str, int]]:
    check_checkpoint(path)
    require_extra("ml", ("torch", "spandrel"), f"{path}: reading these weights the first time")
    from uavcv.nn.upscalers import export_upscaler

    graph, factor = export_upscaler(path)
    return graph, {"factor": factor}
