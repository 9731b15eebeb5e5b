"""Export a `crowns` checkpoint as a bundled model, which serves both `-m` and `--weights`.

Usage: bundle_model.py CHECKPOINT OUTPUT [KEY=VALUE...]

Each KEY is a field of the model card.
"""

import sys
from dataclasses import asdict
from pathlib import Path

import msgspec
import onnx

from uavcv.core.model_card import ModelCard
from uavcv.nn import checkpoints
from uavcv.nn.onnx_export import export_onnx
from uavcv.training.onnx_weights import embed_batch_norms


def bundle_model(checkpoint: Path, output: Path, assignments: list[str]) -> None:
    network, card = checkpoints.load_checkpoint(checkpoint)
    fields = asdict(card) | dict(assignment.split("=", 1) for assignment in assignments)
    export_onnx(network, msgspec.convert(fields, ModelCard, strict=False), output)
    model = onnx.load(output)
    embed_batch_norms(network, model)
    onnx.save(model, output)


if __name__ == "__main__":
    bundle_model(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
