"""Presets, and their resolution with `--set` overrides into training and model configs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from uavcv.core.errors import UsageError
from uavcv.core.settings import apply_overrides
from uavcv.nn.config import CO_DETR, DDQ, DRONE_YOLO, FRUIT_YOLO, STOCK, ModelConfig, get_family
from uavcv.training.config import TrainConfig


@dataclass(frozen=True)
class Preset:
    architecture: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    settings_by_family: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    from_scratch: bool = False


_CPU_DETR_SETTINGS = {"lr": 0.0007, "backbone_lr": 0.5, "clip": 0.1}
_DEFAULT_PRESET = Preset(
    settings_by_family={
        FRUIT_YOLO: {"shape_iou": True},
        DDQ: _CPU_DETR_SETTINGS,
        CO_DETR: _CPU_DETR_SETTINGS,
    }
)
# Settings that the papers omit are the defaults of the frameworks that they used.
_ULTRALYTICS_SETTINGS = {
    **{"imgsz": 640, "whole": True, "momentum": 0.937, "weight_decay": 0.0005, "warm_up": 3},
    **{"mosaic": 1, "zoom_min": 0.5, "zoom_max": 1.5, "turn": 0},
}
_MMDETECTION_SETTINGS = {
    "lr": 0.0002,
    "backbone_lr": 0.1,
    "momentum": 0.9,
    "nms_iou": 0.8,
    "mosaic": 0,
} | {
    "backbone": "resnet50.a1_in1k",
    "width": 256,
    "layers": 6,
    "queries": 900,
}
PRESETS = {
    "yolo-c3": Preset(
        "yolo11n-seg", _ULTRALYTICS_SETTINGS | {"epochs": 200, "batch": 16, "threshold": 0.45}
    ),
    "drone-yolo": Preset(
        "drone-yolo-large",
        _ULTRALYTICS_SETTINGS | {"epochs": 300, "batch": 8, "optimizer": "sgd", "lr": 0.01},
        from_scratch=True,
    ),
    "fallen-fruit": Preset(
        FRUIT_YOLO,
        _ULTRALYTICS_SETTINGS
        | {"epochs": 300, "batch": 16, "optimizer": "adam", "lr": 0.001, "patience": 30},
    ),
    "wildfire": Preset(
        "yolo11n",
        {"epochs": 200, "batch": 2, "patience": 10, "normalize": True, "color": 0},
        {
            DDQ: _MMDETECTION_SETTINGS | {"weight_decay": 0.05},
            CO_DETR: _MMDETECTION_SETTINGS | {"weight_decay": 0.0001, "rois": 512},
        },
    ),
}
_PAPER_PRESETS = {
    DRONE_YOLO: "drone-yolo",
    FRUIT_YOLO: "fallen-fruit",
    DDQ: "wildfire",
    CO_DETR: "wildfire",
}


def get_preset(name: str | None, architecture: str | None) -> Preset:
    """Return the preset `name`. `paper` selects the preset of the architecture's publication."""
    if name != "paper":
        return PRESETS[name] if name else Preset()
    if (family := get_family(architecture)) not in _PAPER_PRESETS:
        raise UsageError(f"--preset paper: is ambiguous here; choose from {', '.join(PRESETS)}")
    return PRESETS[_PAPER_PRESETS[family]]


def resolve_configs(
    architecture: str | None,
    preset: Preset,
    overrides: Mapping[str, str],
    inherited: Mapping[str, Any],
) -> tuple[TrainConfig, ModelConfig]:
    """Merge, in increasing precedence: family defaults, `preset`, `inherited` and `overrides`."""
    family, model_options = get_family(architecture), asdict(ModelConfig())
    layers = (
        _DEFAULT_PRESET.settings_by_family.get(family),
        preset.settings,
        preset.settings_by_family.get(family),
        inherited,
    )
    values = {key: str(value) for layer in layers for key, value in (layer or {}).items()}
    if "minutes" in overrides:
        values.pop("epochs", None)
    values |= overrides
    family_options = ModelConfig().get_options(architecture)
    if unsupported_keys := [
        key for key in overrides if key in model_options and key not in family_options
    ]:
        raise UsageError(f"--set {unsupported_keys[0]}: {architecture or STOCK} has no such option")
    config = apply_overrides(
        TrainConfig(),
        {k: v for k, v in values.items() if k not in model_options},
        tuple(family_options),
    )
    if config.shape_iou and family in (DDQ, CO_DETR):
        raise UsageError(f"--set shape_iou: requires a YOLO architecture, got {architecture}")
    return config, apply_overrides(
        ModelConfig(), {k: v for k, v in values.items() if k in family_options}
    )
