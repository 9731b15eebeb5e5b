"""PyTorch architectures, checkpoints and ONNX export."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
