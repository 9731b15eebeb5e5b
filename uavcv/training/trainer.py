"""Training of a detector, which writes an ONNX file, a checkpoint and training curves."""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from uavcv.core.errors import UavcvError, UsageError, warn
from uavcv.core.model_card import ModelCard
from uavcv.core.output import check_distinct_files, check_replaceable, write_atomically
from uavcv.detect.detector import DEFAULT_TILE_PX
from uavcv.detect.validation import check_images_readable, validate_detector
from uavcv.labels.dataset import Dataset, Sample
from uavcv.metrics.counting import THRESHOLDS
from uavcv.metrics.detection import DetectionEvaluation
from uavcv.models.loading import convert_model, write_model_card
from uavcv.models.network import Network
from uavcv.nn import architectures, checkpoints
from uavcv.nn.config import CROWNS, DINO_CROWNS, MAX_QUERY_COUNT
from uavcv.nn.devices import (
    TrainingCallback,
    choose_batch_size,
    get_cache_bytes,
    preserve_torch_state,
    select_devices,
)
from uavcv.nn.onnx_export import export_onnx
from uavcv.render.curves import write_curves
from uavcv.training.dataset import TrainDataset
from uavcv.training.distributed import start_process_group
from uavcv.training.few_shot import (
    apply_few_shot_defaults,
    choose_architecture,
    estimate_threshold,
    has_disjoint_polygons,
    is_few_shot,
    select_calibration_samples,
)
from uavcv.training.loop import MetricsRow, TrainingLoop
from uavcv.training.presets import Preset
from uavcv.training.resume import InitialWeights, TrainState
from uavcv.training.sampler import CropSampler
from uavcv.training.synthesis import synthesize_images
from uavcv.training.torch_engine import make_torch_network

_CURVE_METRICS = ("map50", "map", "mar", "best_f1")


@dataclass(frozen=True)
class Trainer:
    settings: Mapping[str, str] = field(default_factory=dict)
    """Unparsed values for fields of `TrainConfig` and `ModelConfig`."""
    preset: Preset = field(default_factory=Preset)
    architecture: str | None = None
    weights: Path | None = None
    from_scratch: bool = False
    resume: bool = False
    gsd_m: float | Literal["native"] | None = None
    bands: tuple[int, ...] | None = None
    device: str = "auto"
    jobs: int = 1

    @preserve_torch_state()
    def run(
        self,
        train_set: Dataset,
        val_set: list[Sample],
        output_path: Path,
        on_progress: TrainingCallback,
    ) -> DetectionEvaluation | None:
        """Train, and write `output_path` and its sidecars. Return the evaluation on `val_set`.

        After Ctrl-C, write the best model so far, then raise `KeyboardInterrupt`.
        """
        checkpoint_path = output_path.with_suffix(".pt")
        resume_path = output_path.with_suffix(".resume")
        if self.weights:
            check_distinct_files(checkpoint_path, self.weights)
        for path in (checkpoint_path, resume_path):
            if path.is_file() and not checkpoints.is_uavcv_checkpoint(path):
                raise UavcvError(f"{path}: was not written by uavcv; move it, or choose another -o")
        for suffix in (".curves.csv", ".curves.png"):
            check_replaceable(output_path.with_suffix(suffix))
        devices = select_devices(self.device)
        torch.set_num_threads(self.jobs)
        state, sampler = self._prepare_run(train_set, resume_path, devices)
        network, card, config = state.network, state.card, state.config
        assert card
        if config.patience and not val_set:
            warn(f"{train_set.name}: has no val split with objects, so it cannot stop early")
        if config.batch < len(devices):
            raise UsageError(
                f"--batch {config.batch}: is less than the {len(devices)} devices; increase it"
            )
        check_images_readable(card, val_set, state.bands, self.jobs)
        if resume_path.exists() and not self.resume:
            _back_up_unfinished_run(resume_path)

        def validate_network(ema: Any) -> MetricsRow:
            return _get_curve_metrics(
                validate_detector(make_torch_network(ema, card), val_set, config.iou, state.bands)
            )

        with start_process_group(network, sampler, devices, self.jobs, state.step_state) as (
            train_step,
            run_step,
        ):
            loop = TrainingLoop(
                train_step,
                run_step,
                state.progress,
                validate_network if val_set else None,
                save_state=lambda: state.save(resume_path, train_step.state),
            )
            is_complete = loop.run(on_progress)
        calibration_set = (
            select_calibration_samples(train_set.samples, sampler.examples)
            if is_few_shot(state.architecture, config, train_set)
            else []
        )
        evaluation = self._write_outputs(state, card, calibration_set, val_set, output_path)
        if not is_complete:
            warn(
                f"{output_path} is the best model so far;"
                " rerun the command with --resume to continue"
            )
            raise KeyboardInterrupt
        resume_path.unlink(missing_ok=True)
        return evaluation

    def _create_state(self, train_set: Dataset) -> TrainState:
        weights = InitialWeights.from_options(
            self.architecture, self.preset, self.weights, self.from_scratch
        )
        config, model_config = weights.resolve_configs(self.preset, self.settings)
        name = weights.architecture
        is_pretrained = self.weights or name == DINO_CROWNS
        if is_pretrained and self.preset == Preset() and is_few_shot(name, config, train_set):
            if name == CROWNS and not self.architecture:
                weights = replace(weights, architecture=choose_architecture(config, train_set))
                config, model_config = weights.resolve_configs(self.preset, self.settings)
            keys = {*self.settings, *(["scale"] if self.gsd_m else [])}
            uses_dino = weights.architecture == DINO_CROWNS
            if uses_dino and "components" not in self.settings:
                model_config = replace(model_config, components=has_disjoint_polygons(train_set))
            config = apply_few_shot_defaults(
                config, train_set, keys, uses_dino, model_config.components
            )
        return TrainState.from_weights(weights, len(train_set.classes), (config, model_config))

    def _prepare_run(
        self, train_set: Dataset, resume_path: Path, devices: list[torch.device]
    ) -> tuple[TrainState, CropSampler]:
        data_digest, classes = _hash_labels(train_set), train_set.classes
        if self.resume:
            state = TrainState.from_resume_file(resume_path, self.architecture, self.settings)
            if state.data_digest != data_digest:
                raise UavcvError(
                    f"{resume_path}: was started on other labels than {train_set.name}"
                )
        else:
            state = replace(
                self._create_state(train_set), data_digest=data_digest, bands=self.bands
            )
        task, config = architectures.get_task(state.network), state.config
        if task != "detect" and not train_set.objects.has_polygon.any():
            raise UavcvError(
                f"{train_set.name}: has only boxes, so train without -{task[:3]} in --arch"
            )
        if task == "obb" and config.shape_iou:
            raise UsageError("--set shape_iou: applies to axis-aligned boxes, not to -obb")
        gsd_m = (state.card.gsd_m or "native") if state.card else self.gsd_m
        resize_px = (config.imgsz or DEFAULT_TILE_PX) if config.whole else None
        examples = TrainDataset.load(
            train_set.samples,
            classes,
            gsd_m,
            state.bands,
            resize_px,
            self.jobs,
            get_cache_bytes(devices),
            config.scale,
        )
        examples = examples.normalize(config.normalize)
        card = state.card or _build_card(train_set, examples, state)
        variants = (
            synthesize_images(examples.items, card.tile_px, config) if task == "detect" else []
        )
        # With masks, the sampler also clips polygons exactly, and keeps smaller parts of objects.
        target_type = "segment" if state.architecture == DINO_CROWNS else task
        sampler = CropSampler(examples.items + variants, card.tile_px, config, target_type)
        is_detr = architectures.is_detr(state.network)
        is_batch_explicit = self.resume or "batch" in {*self.settings, *self.preset.settings}
        if devices[0].type == "cuda" and not (
            is_batch_explicit or is_detr or state.architecture == DINO_CROWNS
        ):
            memory_bytes = min(torch.cuda.mem_get_info(device.index)[0] for device in devices)
            batch_size = choose_batch_size(
                state.network, card.tile_px, sampler.crops_per_epoch, memory_bytes, config.batch
            )
            state = replace(state, config=replace(config, batch=batch_size))
            sampler = CropSampler(sampler.examples, card.tile_px, state.config, task)
        if is_detr and not (state.card or "queries" in self.settings):
            # The query count limits a DETR's detections.
            model_config = replace(
                state.model_config,
                queries=max(
                    state.model_config.queries,
                    min(2 * sampler.estimate_max_object_count(), MAX_QUERY_COUNT),
                ),
            )
            state.network.design = model_config
            card = replace(card, design=model_config.get_options(card.architecture))
        return replace(state, card=card), sampler

    def _write_outputs(
        self,
        state: TrainState,
        card: ModelCard,
        calibration_set: list[Sample],
        val_set: list[Sample],
        output_path: Path,
    ) -> DetectionEvaluation | None:
        """Export the model, evaluate it as `detect` would run it, and record its threshold."""
        network = state.network.cpu()
        config = state.config
        curves = state.progress.curves
        evaluation = None
        with (
            write_atomically(output_path) as temporary_path,
            write_atomically(output_path.with_suffix(".pt")) as checkpoint_path,
        ):
            export_onnx(network, card, temporary_path)

            def evaluate_export(samples: list[Sample]) -> DetectionEvaluation:
                exported = Network.from_model(convert_model(temporary_path), jobs=self.jobs)
                return validate_detector(exported, samples, config.iou, state.bands, self.jobs)

            if val_set:
                evaluation = evaluate_export(val_set)
                conf = (
                    _choose_threshold(evaluation) if config.threshold is None else config.threshold
                )
                evaluation = replace(evaluation, conf=conf)
                card = replace(card, threshold=conf)
                write_model_card(temporary_path, card)
            elif config.threshold is None and calibration_set:
                f1_curve = evaluate_export(calibration_set).compute_f1_curve()
                conf = estimate_threshold(f1_curve, state.architecture == DINO_CROWNS)
                card = replace(card, threshold=conf)
                write_model_card(temporary_path, card)
            elif config.threshold is None:
                warn(
                    f"no val split with objects, so the model's threshold is {ModelCard.threshold}"
                )
            checkpoints.save_checkpoint(network, card, checkpoint_path)
        if curves:
            curves[-1] = (_get_curve_metrics(evaluation) if evaluation else {}) | curves[-1]
            write_curves(
                curves,
                output_path.with_suffix(".curves.csv"),
                output_path.with_suffix(".curves.png"),
            )
        return evaluation


def _back_up_unfinished_run(resume_path: Path) -> None:
    """Rename `NAME.resume` to `NAME.N.resume`, with the lowest N that no other run uses."""
    candidates = (resume_path.with_suffix(f".{index}.resume") for index in itertools.count(1))
    backup_path = next(
        path
        for path in candidates
        if not any(path.with_suffix(suffix).exists() for suffix in (".resume", ".onnx", ".pt"))
    )
    resume_path.rename(backup_path)
    warn(
        f"{resume_path}: an unfinished run was renamed to {backup_path};"
        f" to continue it, pass --resume -o {backup_path.with_suffix('.onnx')}"
    )


def _build_card(dataset: Dataset, examples: TrainDataset, state: TrainState) -> ModelCard:
    config, path = state.config, Path(dataset.name).resolve()
    stride = max(32, int(state.network.stride.max()))
    max_size = max(max(example.bounds[2:]) for example in examples.items)
    image_size = max(2 * stride, config.imgsz or min(max_size, DEFAULT_TILE_PX))
    return ModelCard(
        classes=tuple(dataset.classes),
        tile_px=image_size + -image_size % stride,
        stride=stride,
        **examples.card_fields,
        scale=config.scale,
        whole=config.whole,
        threshold=ModelCard.threshold if config.threshold is None else config.threshold,
        nms_iou=config.nms_iou,
        architecture=state.architecture,
        design=state.model_config.get_options(state.architecture) or None,
        training_data=config.credit or (path if path.is_dir() else path.parent).name,
        license=config.license,
        task=architectures.get_task(state.network),
        modality=config.modality,
    )


def _hash_labels(dataset: Dataset) -> str:
    labels = repr((dataset.classes, dataset.objects.labels.tolist())).encode()
    return hashlib.sha256(labels + dataset.objects.boxes.tobytes()).hexdigest()


def _get_curve_metrics(evaluation: DetectionEvaluation) -> MetricsRow:
    metrics = evaluation.to_dict()
    return {key: metrics[key] for key in _CURVE_METRICS}


def _choose_threshold(evaluation: DetectionEvaluation) -> float:
    """Return the median threshold of the F1 plateau, which generalizes better than the peak."""
    curve = evaluation.compute_f1_curve()[1:]
    plateau = THRESHOLDS[1:][curve >= 0.99 * curve.max()]
    return round(float(np.median(plateau)), 2) if curve.any() else ModelCard.threshold
