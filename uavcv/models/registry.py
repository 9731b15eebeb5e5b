"""The trained models that are bundled with uavcv, by name."""

from dataclasses import dataclass
from pathlib import Path

from uavcv.core.errors import UavcvError

DEFAULT_MODEL = "tree-crowns"
_WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


@dataclass(frozen=True)
class BundledModel:
    """Classes, resolution and license are in the card of the ONNX file."""

    name: str
    scores: str
    """A summary of the scores in docs/NAME.md."""

    @property
    def path(self) -> Path:
        return _WEIGHTS_DIRECTORY / f"{self.name}.onnx"


BUNDLED_MODELS = {
    model.name: model
    for model in (
        BundledModel(DEFAULT_MODEL, "F1 0.71 on forest, 0.87 on larch, 0.93 on palms"),
        BundledModel("thermal-people", "AP50 0.90 on people; it misses some"),
    )
}


def resolve_model_path(path: Path) -> Path:
    """Return the file of the bundled model that `path` names, or else `path` itself.

    A directory from `uavcv export` takes precedence over the bundled model of the same name.
    """
    from uavcv.core.model_card import METADATA_NAME  # Deferred: listing models needs no NumPy.

    if str(path) in BUNDLED_MODELS and not (path / METADATA_NAME).exists():
        return BUNDLED_MODELS[str(path)].path
    if not path.suffix and not path.exists():
        raise UavcvError(
            f"{path}: is neither a file nor a bundled model; pass a path or a name"
            f" that uavcv models lists: {', '.join(BUNDLED_MODELS)}"
        )
    return path


def is_bundled(path: Path) -> bool:
    return path.parent == _WEIGHTS_DIRECTORY
