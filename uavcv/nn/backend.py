"""Ultralytics, with its side effects disabled. Import it only through this module.

By default it resolves host names at import, sends telemetry, installs packages, unpickles without
restriction, logs to stdout and writes a settings file. Only its networks and losses are used: its
data loader rewrites JPEGs, writes caches into the dataset and truncates 16 bits to 8.
"""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from typing import Any

import numpy as np

_config_directory = tempfile.mkdtemp(prefix="uavcv-")
atexit.register(shutil.rmtree, _config_directory, ignore_errors=True)
_ENVIRONMENT = {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "YOLO_CONFIG_DIR": _config_directory,
    "ULTRALYTICS_SAFE_LOAD": "true",
}
os.environ.update(_ENVIRONMENT)

with redirect_stdout(sys.stderr), np.printoptions():  # It also changes how arrays are printed.
    from ultralytics.nn.modules import (
        AIFI,
        CBAM,
        MLP,
        OBB,
        Conv,
        Detect,
        RepConv,
        Segment,
        v10Detect,
    )
    from ultralytics.nn.modules import DeformableTransformerDecoderLayer as DecoderLayer
    from ultralytics.nn.tasks import (
        DetectionModel,
        OBBModel,
        SegmentationModel,
        torch_safe_load,
        yaml_model_load,
    )
    from ultralytics.utils import LOGGER
    from ultralytics.utils.loss import BboxLoss
    from ultralytics.utils.loss import v8DetectionLoss as DetectionLoss
    from ultralytics.utils.tal import RotatedTaskAlignedAssigner, TaskAlignedAssigner
    from ultralytics.utils.torch_utils import initialize_weights

LOGGER.disabled = True

__all__ = [
    "AIFI",
    "CBAM",
    "MLP",
    "OBB",
    "BboxLoss",
    "Conv",
    "DecoderLayer",
    "Detect",
    "DetectionLoss",
    "DetectionModel",
    "OBBModel",
    "RepConv",
    "RotatedTaskAlignedAssigner",
    "Segment",
    "SegmentationModel",
    "TaskAlignedAssigner",
    "initialize_weights",
    "torch_safe_load",
    "v10Detect",
    "yaml_model_load",
]


def import_sam_modules() -> tuple[Any, Any, Any]:
    """Return SAM 2's encoder, decoder and transformer classes, which are slow to import."""
    from ultralytics.models.sam.modules import blocks, decoders, encoders

    return encoders.Hiera, decoders.SAM2MaskDecoder, blocks.SAM2TwoWayTransformer
