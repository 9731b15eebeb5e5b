"""Pretrained feature extractors, converted to ONNX once and cached."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from uavcv.core.archive import load_graph, save_graph
from uavcv.core.cache import get_cache_directory, hash_file, load_or_compute
from uavcv.core.errors import UavcvError, require_extra, wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.nn.config import BACKBONE_FILES, BACKBONE_VERSION

DEFAULT_BACKBONE, PAPER_BACKBONE = "dinov2", "vgg16"
_REPOSITORIES = {
    **dict.fromkeys(("vgg16", "vgg-16"), "timm/vgg16.tv_in1k"),
    "dinov2": "facebook/dinov2-small",
    **{f"dinov2-{size}": f"facebook/dinov2-{size}" for size in ("small", "base", "large")},
}


@dataclass(frozen=True)
class Backbone:
    name: str
    """An absolute directory path, a Hugging Face repository, or a timm model name."""
    digest: str
    """The digest of the weights file."""
    side_px: int
    is_flat: bool
    """Whether the features are a flattened spatial map, instead of pooled."""
    graph: bytes
    """The ONNX graph, whose input is channels-last RGB in [0, 1]."""
    version: int = 1
    """The `BACKBONE_VERSION` of the graph."""

    @classmethod
    def open(cls, name: str, version: int = BACKBONE_VERSION) -> Self:
        return register_worker_factory(
            cls._load_or_convert(name := resolve_backbone_name(name), version),
            cls.open,
            name,
            version,
        )

    @classmethod
    def _load_or_convert(cls, name: str, version: int) -> Self:
        with wrap_read_errors(name, "a backbone"):
            key = compute_cache_key(name)

        def load_entry(path: Path) -> Any:
            graph, metadata = load_graph(path, version)
            return cls(**metadata["backbone"] | {"name": name}, graph=graph)

        return load_or_compute(
            get_cache_directory(f"backbones-{version}") / f"{key}.npz",
            lambda: cls.from_torch(*load_torch_backbone(name, version)),
            load_entry,
            lambda path, entry: save_graph(path, version, entry.graph, backbone=entry.metadata),
        )

    @classmethod
    def from_torch(cls, name: str, weights_digest: str, network: Any) -> Self:
        from uavcv.nn.backbones import export_backbone

        with wrap_read_errors(name, "a backbone"):
            graph = export_backbone(network)
        return cls(
            name, weights_digest, network.image_size, network.is_flat, graph, network.version
        )

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "graph"}


def resolve_backbone_name(name: str) -> str:
    """Resolve an alias or a directory. An alias takes precedence over a directory of that name."""
    if name.lower() in _REPOSITORIES:
        return _REPOSITORIES[name.lower()]
    return resolve_repository(name, "a backbone")


def resolve_repository(name: str, description: str) -> str:
    """Return the absolute path of a model's directory, or else `name`, a remote repository."""
    is_directory = name.startswith((".", "/")) or Path(name, BACKBONE_FILES[0]).exists()
    if is_directory and not all(Path(name, file).is_file() for file in BACKBONE_FILES):
        raise UavcvError(
            f"{name}: is not a directory with {description}'s {' and '.join(BACKBONE_FILES)}"
        )
    return str(Path(name).resolve()) if is_directory else name


def compute_cache_key(name: str) -> str:
    """Identify a directory by the content of its files, and a remote repository by its name."""
    if Path(name).is_absolute():
        return "".join(hash_file(Path(name, file)) for file in BACKBONE_FILES)
    return quote(name, "")


def load_torch_backbone(name: str, version: int = BACKBONE_VERSION) -> tuple[str, str, Any]:
    """Return the resolved name, the digest of the weights, and the PyTorch module."""
    require_extra("ml", ("torch", "timm"), f"{name}: reading a backbone the first time")
    from uavcv.nn import backbones

    directory = (
        Path(name)
        if Path(name := resolve_backbone_name(name)).is_absolute()
        else backbones.download_backbone(name)
    )
    with wrap_read_errors(name, "a backbone"):
        network = backbones.load_backbone(directory, version=version)
        return name, hash_file(directory / BACKBONE_FILES[1]), network
