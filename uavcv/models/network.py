"""A detection network with thread-safe inference on windows."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from uavcv.core.errors import UavcvError, describe_error, wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.core.runtime import limit_blas_threads
from uavcv.imagery.normalization import get_fill_value
from uavcv.models.batching import BatchEngine
from uavcv.models.decoding import CandidateFilter, Candidates, ScoreThresholds
from uavcv.models.engines import Engine, Shape, choose_device, create_engine
from uavcv.models.inputs import UINT8_FILL_VALUE
from uavcv.models.loading import BUNDLED_MODEL_PATH, DetectorModel, open_model
from uavcv.models.registry import is_bundled, resolve_model_path


class Network:
    def __init__(self, model: DetectorModel, engine: Engine | BatchEngine) -> None:
        self.model, self.card, self._engine = model, model.card, engine
        self.max_input_size: int | None = min(model.input_shape[2:]) or None
        """The maximum window size in pixels, if the graph has a fixed input size."""
        self.is_batched = isinstance(engine, BatchEngine)
        """If True, windows may be uint8, and those of concurrent calls run in one batch."""

    @classmethod
    def open(
        cls,
        path: Path = BUNDLED_MODEL_PATH,
        device: str = "auto",
        jobs: int = 1,
        force_float32: bool = False,
        classes: Sequence[str] = (),
    ) -> Self:
        """Load a detector and compile it for `device`.

        Args:
            path: An ONNX file, a `.pt` checkpoint or an exported directory.
            force_float32: If True, disable bfloat16 on a CPU and float16 on a GPU.
            classes: The class names in index order, in place of the model's own.
        """
        on_cpu = choose_device(device) == "cpu"
        path = resolve_model_path(path)
        model = open_model(path, on_cpu, classes)
        if model.weights and device == "cuda":
            raise UavcvError(
                f"--device cuda: {path} is an OpenVINO or NCNN export, which runs only on the CPU;"
                " use the .onnx or .pt file"
            )
        network = cls.from_model(model, on_cpu, jobs, force_float32)
        reopen = partial(
            cls.open, device=device, jobs=jobs, force_float32=force_float32, classes=classes
        )
        if is_bundled(path):  # A cluster worker has its own copy, under the same name.
            return register_worker_factory(network, partial(reopen, Path(path.stem)))
        return register_worker_factory(network, reopen, path)

    @classmethod
    def from_model(
        cls,
        model: DetectorModel,
        on_cpu: bool = True,
        jobs: int = 1,
        force_float32: bool = False,
        stream_count: int | None = None,
    ) -> Self:
        # bfloat16 has 8 significant bits: too few for the coordinates of a graph that decodes its
        # own boxes, and for the high-bit-depth input of a network with normalization.
        decodes_boxes = not (model.head.branches or (model.card.design or {}).get("components"))
        force_float32 = force_float32 or decodes_boxes or bool(model.card.normalization)
        with wrap_read_errors(model.name, "a detector"):
            can_batch = model.head.branches and not model.head.angle_encoding
            if not on_cpu and can_batch and stream_count != 1:
                return cls(model, BatchEngine(model, force_float32))
            engine = create_engine(
                model.graph, on_cpu, jobs, force_float32, stream_count, model.weights
            )
        return cls(model, engine)

    def warm_up(self, width: int, height: int) -> None:
        """Start compiling for windows of this size."""
        if not isinstance(self._engine, BatchEngine):
            self._engine.warm_up(self._get_input_shape(height, width))

    def _get_input_shape(self, rows: int, columns: int) -> Shape:
        batch_size, _, height, width = self.model.input_shape
        stride = self.card.stride
        return (
            batch_size or 1,
            height or rows + -rows % stride,
            width or columns + -columns % stride,
            3,
        )

    def __call__(
        self,
        rgb: NDArray[Any],
        thresholds: ScoreThresholds,
        filter_candidates: CandidateFilter = lambda candidates: candidates,
    ) -> Candidates:
        """Return the candidates above `thresholds` in a (row, column, RGB) window in [0, 1]."""
        batch, (rows, columns, _) = rgb[None], rgb.shape
        if (
            batch.shape != (shape := self._get_input_shape(rows, columns))
            or not rgb.flags.c_contiguous
        ):
            fill_value = (
                UINT8_FILL_VALUE
                if rgb.dtype == np.uint8
                else get_fill_value(self.card.normalization)
            )
            batch = np.full(shape, fill_value, np.uint8 if rgb.dtype == np.uint8 else np.float32)
            batch[:, :rows, :columns] = rgb
        try:
            if isinstance(self._engine, BatchEngine):
                with limit_blas_threads():
                    return self._engine.predict(batch[0], thresholds, filter_candidates)
            with self._engine.run(batch) as outputs, limit_blas_threads():
                return self.model.head.decode(
                    outputs, (shape[2], shape[1]), thresholds, filter_candidates
                )
        except (RuntimeError, ValueError) as error:
            raise UavcvError(
                f"{self.model.name}: cannot be run: {describe_error(error)}"
            ) from error
