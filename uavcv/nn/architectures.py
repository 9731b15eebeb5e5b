"""Construction of the trainable networks, and loading of pretrained weights."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from uavcv.core.cache import download_weights
from uavcv.core.errors import UavcvError
from uavcv.nn.backend import DetectionModel, OBBModel, SegmentationModel, yaml_model_load
from uavcv.nn.config import (
    CO_DETR,
    CROWNS,
    DDQ,
    DINO_CROWNS,
    DOWNLOAD_HINT,
    DRONE_YOLO,
    FRUIT_YOLO,
    ModelConfig,
    get_family,
)
from uavcv.nn.detectors.drone_yolo import build_drone_yolo
from uavcv.nn.detectors.fruit_yolo import build_fruit_yolo

WEIGHTS_BASE_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_MODEL_CLASSES = {
    "Detect": DetectionModel,
    "v10Detect": DetectionModel,
    "Segment": SegmentationModel,
    "OBB": OBBModel,
    "OBB26": OBBModel,
}
# The fraction of the trainable weights that a checkpoint must supply: about the size of a backbone.
_MIN_MATCHED_FRACTION = 0.3


def build_network(
    architecture: str | dict[str, Any],
    class_count: int,
    model_config: ModelConfig | None = None,
    pretrained: bool = False,
) -> Any:
    """Build a network from a name or an Ultralytics YAML dict. `pretrained` applies to timm."""
    model_config = model_config or ModelConfig()
    if isinstance(architecture, dict):
        return _prepare_for_training(_build_from_yaml(architecture, class_count))
    # These imports are deferred: timm and torchvision take seconds to load.
    if architecture == DINO_CROWNS:
        from uavcv.nn.detectors.dino_crowns import DinoComponentDetector, DinoCrownDetector

        detector_class = DinoComponentDetector if model_config.components else DinoCrownDetector
        return detector_class(class_count, pretrained)
    if (family := get_family(architecture)) == CROWNS:
        from uavcv.nn.detectors.crowns import CrownDetector

        return CrownDetector(class_count, pretrained)
    if family == DDQ:
        from uavcv.nn.detectors.ddq import Ddq

        return Ddq(class_count, model_config, pretrained)
    if family == CO_DETR:
        from uavcv.nn.detectors.co_detr import CoDetr

        return CoDetr(class_count, model_config, pretrained)
    if family == DRONE_YOLO:
        return _prepare_for_training(
            build_drone_yolo(architecture.rpartition("-")[2], class_count, model_config)
        )
    if family == FRUIT_YOLO:
        return _prepare_for_training(build_fruit_yolo(class_count, model_config))
    return build_network(yaml_model_load(f"{architecture}.yaml"), class_count)


def _build_from_yaml(model_yaml: dict[str, Any], class_count: int) -> Any:
    if (head := model_yaml["head"][-1][2]) not in _MODEL_CLASSES:
        raise UavcvError(f"--weights: a {head} head cannot be trained; pass --arch")
    return _MODEL_CLASSES[head](model_yaml, nc=class_count, verbose=False)


def _prepare_for_training(network: Any) -> Any:
    # One mask for each object, so that overlapping objects keep their complete masks.
    network.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, angle=1.0, overlap_mask=False)
    # Initialize boxes at about 3 cells wide. Ultralytics' 15 gives a small object almost no IoU.
    head = network.model[-1]
    for branch in (*head.cv2, *getattr(head, "one2one_cv2", ())) if head.reg_max > 1 else ():
        branch[-1].bias.data = -0.5 * torch.arange(float(head.reg_max)).repeat(4)
    return network


def get_task(network: Any) -> str:
    """Return the value of `ModelCard.task` for `network`."""
    if isinstance(network, OBBModel):
        return "obb"
    return "segment" if isinstance(network, SegmentationModel) else "detect"


def is_detr(network: Any) -> bool:
    return hasattr(network, "teachers")


def download_pretrained_weights(name: str) -> Path:
    """Return the path of Ultralytics' checkpoint for `name`, downloading it on first use."""
    anchor_free = "u" if name.startswith("yolov5") else ""
    return download_weights(f"{WEIGHTS_BASE_URL}/{name}{anchor_free}.pt", DOWNLOAD_HINT)


def transfer_weights(network: Any, pretrained_model: Any, weights_path: Path) -> None:
    """Copy each tensor whose key and shape match. Class layers of another size are skipped."""
    target_state, source_state = network.state_dict(), pretrained_model.state_dict()
    # The 3 x 3 branch of a RepVGG block takes the weights of the convolution that it replaces.
    candidates = {
        key: source_state.get(key, source_state.get(key.replace(".conv1.", ".")))
        for key in target_state
    }
    matched = {
        k: v for k, v in candidates.items() if v is not None and v.shape == target_state[k].shape
    }
    total_count = sum(tensor.numel() for tensor in network.parameters() if tensor.requires_grad)
    if sum(tensor.numel() for tensor in matched.values()) < _MIN_MATCHED_FRACTION * total_count:
        raise UavcvError(
            f"{weights_path}: weights are for another architecture, or fused; omit --arch"
        )
    network.load_state_dict(matched, strict=False)
