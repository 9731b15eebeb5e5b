"""Loading of detector files. Each is converted for inference once, and cached by its digest."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml

from uavcv.core.cache import get_cache_directory, hash_file, load_or_compute
from uavcv.core.errors import UavcvError, require_extra, wrap_read_errors
from uavcv.core.model_card import CARD_KEY, METADATA_NAME, ModelCard
from uavcv.core.output import create_temporary_directory
from uavcv.models.decoding import ConvLayer, DetectionHead
from uavcv.models.engines import OpenVinoEngine
from uavcv.models.layouts import count_prototypes, identify_layout
from uavcv.models.registry import BUNDLED_MODELS, DEFAULT_MODEL, resolve_model_path

BUNDLED_MODEL_PATH = BUNDLED_MODELS[DEFAULT_MODEL].path
# The file names of the graph, the weights and the metadata in an exported directory.
OPENVINO_FILES, NCNN_FILES = ("model.xml", "model.bin"), ("model.ncnn.param", "model.ncnn.bin")
_CACHE_NAME = "detectors-5"  # Increment when `DetectorModel.save` or `split_head` changes.


@dataclass(frozen=True)
class DetectorModel:
    name: str
    digest: str
    card: ModelCard
    graph: bytes
    """The ONNX graph, whose outputs are the inputs of `head`."""
    head: DetectionHead
    input_shape: tuple[int, ...]
    """(batch, channels, height, width), with 0 for a dynamic axis."""
    weights: bytes = b""
    """The weights of an exported directory, whose `graph` is OpenVINO IR or NCNN, not ONNX."""

    def save(self, path: Path) -> None:
        branches = self.head.branches + self.head.extra_branches
        layers = [layer for branch in branches for layer in branch]
        metadata = {
            "card": self.card.to_json(),
            "input_shape": self.input_shape,
            "branches": [[layer[2:] for layer in branch] for branch in branches],
            "levels": len(self.head.branches),
            "angle_encoding": self.head.angle_encoding,
        }
        arrays = [array for layer in layers for array in layer[:2]]
        np.savez(path, *arrays, graph=np.frombuffer(self.graph, "u1"), facts=json.dumps(metadata))

    @classmethod
    def load(cls, path: Path, name: str, digest: str) -> DetectorModel:
        with np.load(path) as archive:
            metadata = json.loads(archive["facts"].item())
            card = ModelCard.from_json(metadata["card"])
            arrays = (archive[key] for key in archive.files if key.startswith("arr_"))
            branches = [
                [ConvLayer(next(arrays), next(arrays), *shape) for shape in branch]
                for branch in metadata["branches"]
            ]
            head = replace(
                DetectionHead.from_card(card),
                branches=branches[: metadata["levels"]],
                extra_branches=branches[metadata["levels"] :],
                angle_encoding=metadata["angle_encoding"],
            )
            return cls(
                name, digest, card, archive["graph"].tobytes(), head, (*metadata["input_shape"],)
            )


def open_model(
    path: Path = BUNDLED_MODEL_PATH, sparse: bool = True, classes: Sequence[str] = ()
) -> DetectorModel:
    """Load a bundled model by name, an ONNX file, a checkpoint or an exported directory.

    See `split_head` for `sparse`. `classes` replaces the model's class names, if it has any.
    """
    path = resolve_model_path(path)
    if path.is_dir() or path.name in OPENVINO_FILES + NCNN_FILES:
        model = _load_exported_model(path if path.is_dir() else path.parent)
    else:
        with wrap_read_errors(path, "a detector"):
            file_digest = hash_file(path)
        cache_name = f"{file_digest}-{'sparse' if sparse else 'dense'}-{len(classes)}.npz"
        model = load_or_compute(
            get_cache_directory(_CACHE_NAME) / cache_name,
            lambda: convert_model(path, sparse, classes),
            lambda entry_path: DetectorModel.load(entry_path, str(path), file_digest),
            lambda entry_path, model: model.save(entry_path),
        )
    if not classes:
        return model
    if len(classes) != len(model.card.classes):
        raise UavcvError(
            f"--classes: expected {len(model.card.classes)} names for {path}, got {len(classes)}"
        )
    digest = hashlib.sha256(json.dumps([model.digest, *classes]).encode()).hexdigest()
    return replace(model, digest=digest, card=replace(model.card, classes=tuple(classes)))


def _load_exported_model(directory: Path) -> DetectorModel:
    with wrap_read_errors(directory, "an exported detector"):
        names = NCNN_FILES if (directory / NCNN_FILES[0]).exists() else OPENVINO_FILES
        if not (directory / names[0]).exists():
            raise ValueError(
                f"it holds no {OPENVINO_FILES[0]} or {NCNN_FILES[0]} from uavcv export"
            )
        if not isinstance(
            metadata := yaml.safe_load((directory / METADATA_NAME).read_bytes()), dict
        ):
            raise ValueError(f"its {METADATA_NAME} is damaged")
        card = ModelCard.from_json(metadata[CARD_KEY])
        digests = {name: hash_file(directory / name) for name in names}
        for name in names:  # NCNN reads past the end of truncated weights.
            if metadata.get("digests", digests)[name] != digests[name]:
                raise ValueError(f"its {name} is damaged or was changed; export it again")
        graph, weights = ((directory / name).read_bytes() for name in names)
        head = DetectionHead.from_card(card)
        image_size = metadata["fixed_px"]
        return DetectorModel(
            str(directory),
            digests[names[1]],
            card,
            graph,
            head,
            (1, 3, image_size, image_size),
            weights,
        )


@contextmanager
def ensure_onnx(path: Path) -> Iterator[Path]:
    """Yield `path` if it is an ONNX file, or else a temporary ONNX export of the checkpoint."""
    path = resolve_model_path(path)
    if path.suffix.lower() == ".onnx":
        yield path
        return
    if path.suffix.lower() != ".pt":
        raise UavcvError(f"{path}: a detector is an .onnx or .pt file")
    require_extra("ml", ("torch", "ultralytics"), f"{path}: reading a .pt file")
    from uavcv.nn import checkpoints, onnx_export

    with create_temporary_directory() as temporary_directory:
        with wrap_read_errors(path, "a detector"):
            onnx_export.export_onnx(
                *checkpoints.load_checkpoint(path), onnx_path := temporary_directory / "model.onnx"
            )
        yield onnx_path


def convert_model(path: Path, sparse: bool = True, classes: Sequence[str] = ()) -> DetectorModel:
    """Load a model as `open_model` does, without the cache."""
    from uavcv.models import graph, graph_index  # Deferred: a cached model needs no onnx.

    path = resolve_model_path(path)
    with ensure_onnx(path) as onnx_path, wrap_read_errors(path, "a detector"):
        network, metadata = graph.load_onnx(onnx_path)
        card = ModelCard.from_metadata(metadata, classes)
        shape = graph_index.get_input_shape(network)
        if shape[1] not in (0, 3):
            raise ValueError(f"it takes {shape[1]} channels, not RGB")
        head = graph.split_head(network, card, sparse)
        model = DetectorModel(
            str(path), hash_file(path), card, network.SerializeToString(), head, shape
        )
        return model if head.branches or CARD_KEY in metadata else _add_layout(model, metadata)


def _add_layout(model: DetectorModel, metadata: dict[str, str]) -> DetectorModel:
    """Run a graph that decodes its own boxes on a probe image, to identify its output layout."""
    batch_size, _, height, width = model.input_shape
    height, width = height or model.card.tile_px, width or model.card.tile_px
    batch = np.random.default_rng(0).random((batch_size or 1, height, width, 3), np.float32)
    engine = OpenVinoEngine(model.graph, jobs=1, force_float32=True)
    engine.warm_up(batch.shape)
    with engine.run(batch) as outputs:
        layout = identify_layout(
            outputs, (width, height), len(model.card.classes), metadata, model.card.task == "obb"
        )
        task = "segment" if count_prototypes(outputs) else model.card.task
    card = replace(model.card, layout=layout.value, task=task)
    return replace(model, card=card, head=replace(model.head, layout=layout))


def write_model_card(path: Path, card: ModelCard) -> None:
    """Replace the model card of an ONNX file."""
    import onnx

    network = onnx.load(path, format="protobuf")
    onnx.helper.set_model_props(network, card.to_metadata())
    path.write_bytes(network.SerializeToString())
