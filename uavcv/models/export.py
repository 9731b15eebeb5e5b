"""Export of a detector to OpenVINO (float32 or INT8) and NCNN.

Each export is a directory with Ultralytics' file names.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from uavcv.core.cache import hash_file
from uavcv.core.errors import UavcvError, describe_error
from uavcv.core.model_card import METADATA_NAME, ModelCard
from uavcv.core.output import check_disk_space
from uavcv.core.runtime import ignore_log_warnings
from uavcv.models.decoding import Float32Array
from uavcv.models.engines import Shape, import_openvino
from uavcv.models.graph import load_onnx
from uavcv.models.loading import NCNN_FILES, OPENVINO_FILES

CALIBRATION_WINDOW_COUNT = 100


class CalibrationRecorder:
    """An `Engine` that returns no detections and keeps a reservoir sample of its inputs."""

    def __init__(self, class_count: int) -> None:
        self.windows: list[Float32Array] = []
        self._empty_output = np.zeros((1, 4 + class_count, 1), np.float32)
        self._rng, self._window_count = np.random.default_rng(0), 0

    def warm_up(self, shape: Shape) -> None:
        return

    @contextmanager
    def run(self, batch: Float32Array) -> Iterator[Sequence[Float32Array]]:
        self._window_count += 1
        if len(self.windows) < CALIBRATION_WINDOW_COUNT:
            self.windows.append(batch.copy())
        elif (slot := self._rng.integers(self._window_count)) < CALIBRATION_WINDOW_COUNT:
            self.windows[slot] = batch.copy()
        yield [self._empty_output]


def write_openvino(
    source: Path,
    card: ModelCard,
    directory: Path,
    image_size: int | None,
    windows: Sequence[Float32Array] = (),
) -> None:
    """Convert the ONNX file `source`. With calibration `windows`, quantize it to INT8."""
    openvino = import_openvino()
    model = openvino.Core().read_model(load_onnx(source)[0].SerializeToString())
    if image_size:
        model.reshape([1, 3, image_size, image_size])
    if windows:
        model = _quantize_model(model, windows)
    try:
        openvino.save_model(model, directory / OPENVINO_FILES[0], compress_to_fp16=False)
    except RuntimeError as error:
        reason = "is its disk full?" if "iostream" in str(error) else describe_error(error)
        raise UavcvError(f"{directory.parent}: cannot be written: {reason}") from error
    _write_metadata(card, directory, image_size, OPENVINO_FILES)


def _quantize_model(model: Any, windows: Sequence[Float32Array]) -> Any:
    with (
        Path(os.devnull).open("w") as null_stream,
        redirect_stdout(null_stream),  # Hides progress bars.
        ignore_log_warnings("torch.utils.cpp_extension"),  # It warns without CUDA.
    ):
        import nncf  # After `import_openvino`, which also disables NNCF's telemetry.

        with ignore_log_warnings("nncf"):
            return nncf.quantize(
                model,
                nncf.Dataset(windows, lambda batch: batch.transpose(0, 3, 1, 2)),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(windows),
                ignored_scope=nncf.IgnoredScope(names=_find_decoding_nodes(model), validate=False),
            )


def _find_decoding_nodes(model: Any) -> list[str]:
    """Return the nodes after the last convolutions. Their coordinates need more than 8 bits."""
    names, unvisited = set[str](), list(model.get_results())
    while unvisited:
        name = (node := unvisited.pop()).get_friendly_name()
        operator_type = node.get_type_name()
        if (
            name not in names
            and operator_type != "ShapeOf"
            and (operator_type != "Convolution" or _is_dfl(node))
        ):
            names.add(name)
            unvisited += [value.get_node() for value in node.input_values()]
    return sorted(names)


def _is_dfl(convolution: Any) -> bool:
    """Return whether `convolution` is the DFL layer, which converts bins to a distance."""
    return ".dfl." in convolution.input_value(1).get_node().get_friendly_name()


def write_ncnn(source: Path, card: ModelCard, directory: Path, image_size: int) -> None:
    """Convert the ONNX file `source` for a fixed `image_size`."""
    package = find_spec("pnnx")  # Importing it would load PyTorch, only to start this program.
    assert package and package.origin
    (directory / "model.onnx").write_bytes(load_onnx(source)[0].SerializeToString())
    program = Path(package.origin).with_name("pnnx")
    size = f"inputshape=[1,3,{image_size},{image_size}]"
    result = subprocess.run(
        [program, "model.onnx", size, f"fp16={int(not card.normalization)}"],
        cwd=directory,
        capture_output=True,
        text=True,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        check=False,
    )
    check_disk_space(directory / "model.onnx")  # pnnx does not report a full disk.
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise UavcvError(
            f"{source}: cannot be converted to NCNN: {last_line}; try --format openvino"
        )
    _write_metadata(card, directory, image_size, NCNN_FILES)


def _write_metadata(
    card: ModelCard, directory: Path, image_size: int | None, names: Sequence[str]
) -> None:
    size = {"imgsz": [image_size or card.tile_px] * 2, "fixed_px": image_size or 0}
    digests = {name: hash_file(directory / name) for name in names}
    metadata = {**card.to_metadata(), **size, "digests": digests}
    (directory / METADATA_NAME).write_text(yaml.safe_dump(metadata), "utf-8")


FORMAT_FILES = {"openvino": OPENVINO_FILES, "openvino-int8": OPENVINO_FILES, "ncnn": NCNN_FILES}
