"""Pretrained weights from timm and Hugging Face."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from torch import Tensor

from uavcv.core.errors import UavcvError, UsageError, describe_error, warn
from uavcv.core.model_card import IMAGENET_MEAN, IMAGENET_STD
from uavcv.nn.config import BACKBONE_FILES, DOWNLOAD_HINT


def standardize_input(rgb: Tensor) -> Tensor:
    return (rgb - IMAGENET_MEAN) / IMAGENET_STD


def download_repository(name: str, option: str | None = None) -> Path:
    """Return the directory of a model's files, downloaded on first use. `option` accepts one."""
    with suppress(FileNotFoundError, ValueError):
        _, weights = (hf_hub_download(name, file, local_files_only=True) for file in BACKBONE_FILES)
        return Path(weights).parent
    warn(f"downloading {name} from Hugging Face on first use")
    try:
        _, weights = (hf_hub_download(name, file) for file in BACKBONE_FILES)
        return Path(weights).parent
    except Exception as error:
        hint = f"; pass {option} a directory that contains its {' and '.join(BACKBONE_FILES)}"
        raise UavcvError(
            f"{name}: cannot be downloaded: {describe_error(error)}{hint if option else ''}"
        ) from error


def create_timm_model(name: str, pretrained: bool, strides: tuple[int, ...] = ()) -> Any:
    """Create a timm model. With `strides`, it returns the feature maps at those strides."""
    options: dict[str, Any] = {}
    if strides:
        options = {"features_only": True, "out_indices": range(-len(strides), 0)}
    try:
        if not timm.is_model(name):  # Other names make timm download a config file.
            raise ValueError("timm has no such model")
        network: Any = timm.create_model(name, **options)
        if strides and tuple(network.feature_info.reduction()) != strides:
            raise ValueError(f"its last maps are not at strides {strides}")
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"--set backbone={name}: {describe_error(error)}; try resnet50") from error
    if not pretrained:
        return network
    warn(f"starting from timm's {name}, which is downloaded from Hugging Face on first use")
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:
        raise UavcvError(
            f"{name}: cannot be downloaded: {describe_error(error)}; {DOWNLOAD_HINT}"
        ) from error
