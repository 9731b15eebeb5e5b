"""Loading and saving of `.pt` checkpoints."""

import copy
import io
import json
from pathlib import Path
from typing import Any

import torch

from uavcv.core.archive import check_checkpoint
from uavcv.core.errors import wrap_read_errors
from uavcv.core.model_card import CARD_KEY, ModelCard
from uavcv.nn.architectures import build_network, get_task
from uavcv.nn.backend import OBB, Detect, DetectionModel, Segment, torch_safe_load, v10Detect
from uavcv.nn.config import STOCK, ModelConfig, get_family


def load_checkpoint(path: Path) -> tuple[Any, ModelCard]:
    """Load a uavcv or Ultralytics checkpoint. Only tensors and allowlisted layers are unpickled."""
    with wrap_read_errors(path, "a checkpoint"):
        check_checkpoint(path)  # Also stops Ultralytics from downloading a missing file.
        try:
            checkpoint, _ = torch_safe_load(str(path.absolute()), safe_only=True)
        except TypeError:
            raise ValueError("it is damaged, or holds code or layers that are not stock") from None
        if CARD_KEY in checkpoint and "state" in checkpoint:
            return unpack_checkpoint(checkpoint)
        network = checkpoint.get("ema") or checkpoint.get("model")
        head = network.model[-1] if isinstance(network, DetectionModel) else None
        if type(head) not in (Detect, v10Detect) and not isinstance(head, Segment | OBB):
            raise ValueError("it is not a supported YOLO model; for RT-DETR, export it to ONNX")
        card = ModelCard.from_json(checkpoint[CARD_KEY]) if CARD_KEY in checkpoint else None
        return network.float().eval(), card or _infer_card(
            network, checkpoint.get("train_args") or {}
        )


def is_uavcv_checkpoint(path: Path) -> bool:
    return b'"training_data"' in path.read_bytes()  # A key of `ModelCard`.


def _infer_card(network: Any, train_args: dict[str, Any]) -> ModelCard:
    metadata = {
        "names": json.dumps(network.names),
        "imgsz": json.dumps(train_args.get("imgsz", 640)),
        "stride": str(int(network.stride.max())),
        "license": "AGPL-3.0",
        "task": get_task(network),
    }
    return ModelCard.from_metadata(metadata)


def pack_checkpoint(network: Any, card: ModelCard) -> dict[str, Any]:
    """Return the card, the state dict and, for an unnamed architecture, its YAML dict."""
    yaml_entry = {} if card.architecture else {"plan": network.yaml}
    return {CARD_KEY: card.to_json(), "state": network.state_dict(), **yaml_entry}


def unpack_checkpoint(checkpoint: dict[str, Any]) -> tuple[Any, ModelCard]:
    card = ModelCard.from_json(checkpoint[CARD_KEY])
    model_config = ModelConfig(**card.design or {})
    network = build_network(
        card.architecture or checkpoint["plan"], len(card.classes), model_config
    )
    network.load_state_dict(checkpoint["state"])
    return network.eval(), card


def save_checkpoint(network: Any, card: ModelCard, path: Path) -> None:
    """Save in Ultralytics' format if its tools can run the network correctly, else in uavcv's."""
    if get_family(card.architecture) != STOCK or card.normalization:
        return write_checkpoint(pack_checkpoint(network, card), path)
    network_copy = copy.deepcopy(network)
    network_copy.names, network_copy.args = dict(enumerate(card.classes)), {}
    train_args = {"task": card.task, "imgsz": card.tile_px}
    return write_checkpoint(
        {CARD_KEY: card.to_json(), "model": network_copy, "train_args": train_args}, path
    )


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # With a path, PyTorch would store the random temporary name in the file.
    torch.save(checkpoint, buffer)
    path.write_bytes(buffer.getvalue())
