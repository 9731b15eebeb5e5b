"""Export of a detector to another format, with its accuracy before and after."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uavcv.core.errors import UavcvError, UsageError, format_names, require_extra
from uavcv.core.model_card import METADATA_NAME
from uavcv.core.output import create_temporary_directory, write_atomically
from uavcv.core.output_directory import OutputDirectory
from uavcv.detect.detector import Detector, Settings
from uavcv.detect.validation import validate_detector
from uavcv.labels.dataset import Dataset, Sample
from uavcv.models import export
from uavcv.models.decoding import DetectionHead, Float32Array
from uavcv.models.loading import (
    DetectorModel,
    convert_model,
    ensure_onnx,
    open_model,
)
from uavcv.models.network import Network
from uavcv.nn.config import DINO_CROWNS

INT8_FORMAT = "openvino-int8"
_METRICS = ("map50", "map", "f1")


@dataclass(frozen=True)
class Exporter:
    format: str
    image_size: int | None = None
    """If set, the fixed input size in pixels."""
    dataset: Dataset | None = None
    """Its train split calibrates INT8 quantization, and its val split evaluates the export."""
    force: bool = False
    jobs: int = 1

    def run(self, source: Path, output_path: Path) -> dict[str, Any]:
        """Export `source`, and return the metrics `before` and `after` if `dataset` is set."""
        if self.format in (INT8_FORMAT, "ncnn"):
            packages = ("nncf",) if self.format == INT8_FORMAT else ("pnnx", "ncnn")
            require_extra("edge", packages, f"--format {self.format}")
        with ensure_onnx(source) as onnx_path, create_temporary_directory() as temporary_directory:
            model = replace(convert_model(onnx_path), name=str(source))
            image_size, val_set = self._resolve_image_size(model), self._get_val_set(model)
            if self.format == "onnx":
                with write_atomically(output_path) as temporary_path:
                    shutil.copyfile(onnx_path, temporary_path)
            else:
                self._convert_model(onnx_path, model, temporary_directory, image_size)
                self._write_outputs(temporary_directory, output_path, model.digest)
        if not val_set:
            return {}
        exported_model = open_model(output_path)
        # Use the same input shape for both, so that only the format differs.
        source_model = replace(model, input_shape=exported_model.input_shape)
        evaluations = {
            name: validate_detector(
                Network.from_model(item, jobs=self.jobs, force_float32=True),
                val_set,
                jobs=self.jobs,
            )
            for name, item in {"before": source_model, "after": exported_model}.items()
        }
        return {
            name: {key: item.to_dict()[key] for key in _METRICS}
            for name, item in evaluations.items()
        }

    def _resolve_image_size(self, model: DetectorModel) -> int | None:
        fixed_size, stride = min(model.input_shape[2:]), model.card.stride
        if self.image_size and fixed_size not in (0, self.image_size):
            raise UsageError(
                f"--imgsz {self.image_size}: {model.name} has a fixed size of {fixed_size} px"
            )
        if self.image_size and self.image_size % stride:
            raise UsageError(f"--imgsz: expected a multiple of {stride}, got {self.image_size}")
        if self.format == "ncnn" and "queries" in (model.card.design or {}):
            raise UavcvError(f"{model.name}: NCNN cannot run a DETR; try --format openvino")
        if self.format == "ncnn" and model.card.architecture == DINO_CROWNS:
            raise UavcvError(f"{model.name}: NCNN cannot run {DINO_CROWNS}; try --format openvino")
        return (
            self.image_size or fixed_size or (model.card.tile_px if self.format == "ncnn" else None)
        )

    def _get_val_set(self, model: DetectorModel) -> list[Sample]:
        if not self.dataset:
            return []
        samples = (
            self.dataset.select_split("val") if len(self.dataset.splits) > 1 else self.dataset
        ).samples
        if not any(
            (sample.objects.get_class_ids(model.card.classes) >= 0).any() for sample in samples
        ):
            raise UavcvError(
                f"{self.dataset.name}:"
                f" has no {format_names(model.card.classes)} to score {model.name} on,"
                f" but {format_names(self.dataset.classes)}; pass --rename OLD=NEW"
            )
        return samples

    def _convert_model(
        self, onnx_path: Path, model: DetectorModel, directory: Path, image_size: int | None
    ) -> None:
        if self.format == "ncnn":
            return export.write_ncnn(onnx_path, model.card, directory, image_size or 0)
        windows = (
            self._collect_calibration_windows(model, image_size or 0)
            if self.format == INT8_FORMAT
            else []
        )
        return export.write_openvino(onnx_path, model.card, directory, image_size, windows)

    def _collect_calibration_windows(
        self, model: DetectorModel, image_size: int
    ) -> list[Float32Array]:
        assert self.dataset
        class_count = len(model.card.classes)
        samples = self.dataset.select_train_split().samples
        recorder = export.CalibrationRecorder(class_count)
        headless_model = replace(
            model, head=DetectionHead([], class_count), input_shape=(1, 3, image_size, image_size)
        )
        calibration_samples = samples[:: max(1, len(samples) // export.CALIBRATION_WINDOW_COUNT)]
        detector = Detector(Network(headless_model, recorder), Settings())
        for result in detector.run(str(sample.image) for sample in calibration_samples):
            if result.error:
                raise UavcvError(result.error)
        if not recorder.windows:
            raise UavcvError(
                f"{self.dataset.name}: its images are blank, so calibration has no data"
            )
        return recorder.windows

    def _write_outputs(
        self, temporary_directory: Path, output_path: Path, fingerprint: str
    ) -> None:
        directory = OutputDirectory(output_path, self.force)
        names = (*export.FORMAT_FILES[self.format], METADATA_NAME)
        for name in names:
            directory.is_current(output_path / name, "")
        for name in names:
            directory.write_chunks(
                output_path / name,
                [(temporary_directory / name).read_bytes()],
                fingerprint,
                "model",
            )
        directory.remove_stale_files()
        directory.write_manifest()
