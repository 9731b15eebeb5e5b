"""The initial state of a run: pretrained weights, random weights, or a `.resume` file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from uavcv.core.archive import check_checkpoint
from uavcv.core.errors import UavcvError, UsageError, wrap_read_errors
from uavcv.core.model_card import ModelCard
from uavcv.core.output import write_atomically
from uavcv.core.serialization import check_version
from uavcv.core.settings import apply_overrides
from uavcv.models.registry import BUNDLED_MODELS, is_bundled, resolve_model_path
from uavcv.nn import architectures, checkpoints
from uavcv.nn.config import (
    DEFAULT_ARCHITECTURE,
    DINO_CROWNS,
    DRONE_YOLO,
    FRUIT_YOLO,
    STOCK,
    ModelConfig,
    get_family,
)
from uavcv.training import onnx_weights
from uavcv.training.config import TrainConfig
from uavcv.training.loop import Progress
from uavcv.training.presets import Preset, resolve_configs

VERSION = 1
"""The format version of `.resume` files."""
_MUTABLE_KEYS = ("epochs", "minutes", "patience", "checks")


@dataclass(frozen=True)
class InitialWeights:
    architecture: str | None
    """That of the network to train, which may differ from the checkpoint's."""
    path: Path | None
    network: Any
    card: ModelCard
    is_random: bool

    @classmethod
    def from_options(
        cls, name: str | None, preset: Preset, path: Path | None, from_scratch: bool
    ) -> Self:
        if path and from_scratch:
            raise UsageError("pass --weights or --from-scratch, not both")
        path = path and resolve_model_path(path)
        if path and path.suffix.lower() != ".pt" and not is_bundled(path):
            raise UsageError(
                f"{path}: --weights takes a .pt checkpoint, or {' or '.join(BUNDLED_MODELS)}"
            )
        from_scratch = from_scratch or preset.from_scratch
        if not path:
            name = name or preset.architecture or DEFAULT_ARCHITECTURE
            if get_family(name) == STOCK and not from_scratch:
                path = architectures.download_pretrained_weights(name)
        load = (
            onnx_weights.load_network if path and is_bundled(path) else checkpoints.load_checkpoint
        )
        network, card = load(path) if path else (None, ModelCard(()))
        return cls(name or card.architecture, path, network, card, from_scratch)

    def resolve_configs(
        self, preset: Preset, overrides: Mapping[str, str]
    ) -> tuple[TrainConfig, ModelConfig]:
        """Return the settings of a run, which inherits the checkpoint's options and scale."""
        name, card = self.architecture, self.card
        is_random_yolo = not self.path and get_family(name) in (STOCK, DRONE_YOLO, FRUIT_YOLO)
        if is_random_yolo and preset == Preset():
            preset = Preset(settings={"optimizer": "muon"})
        config, model_config = resolve_configs(name, preset, overrides, card.design or {})
        if name == card.architecture and "scale" not in overrides and not config.whole:
            config = replace(config, scale=card.scale)
        return config, model_config


@dataclass(frozen=True)
class TrainState:
    network: Any
    architecture: str | None
    config: TrainConfig
    model_config: ModelConfig
    card: ModelCard | None = None
    """This and the following fields are restored when a run is resumed."""
    data_digest: str = ""
    bands: tuple[int, ...] | None = None
    step_state: dict[str, Any] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)

    @classmethod
    def from_weights(
        cls, weights: InitialWeights, class_count: int, configs: tuple[TrainConfig, ModelConfig]
    ) -> Self:
        name, (config, model_config) = weights.architecture, configs
        torch.manual_seed(config.seed)
        architecture: Any = name or getattr(weights.network, "yaml", None)
        network = architectures.build_network(
            architecture, class_count, model_config, not weights.path and not weights.is_random
        )
        if weights.path:
            architectures.transfer_weights(network, weights.network, weights.path)
        if name == DINO_CROWNS and weights.card.architecture != name and not weights.is_random:
            network.load_pretrained_dino()
        return cls(network, name, config, model_config)

    @classmethod
    def from_resume_file(cls, path: Path, name: str | None, overrides: Mapping[str, str]) -> Self:
        """Restore an interrupted run. `overrides` may change only `_MUTABLE_KEYS`."""
        if not path.exists():
            raise UavcvError(
                f"{path}: does not exist, so there is no unfinished run; omit --resume to start one"
            )
        with wrap_read_errors(path, "an unfinished run"):
            check_checkpoint(path)
            checkpoint = torch.load(path, "cpu", weights_only=True)
            check_version(checkpoint["version"], VERSION)
            network, card = checkpoints.unpack_checkpoint(checkpoint)
            saved_config = TrainConfig(**checkpoint["recipe"])
            model_config = ModelConfig(**card.design or {})
            progress = Progress(**checkpoint["progress"])
        model_overrides = {
            key: text for key, text in overrides.items() if key in asdict(model_config)
        }
        base_config = (
            replace(saved_config, epochs=None, minutes=None)
            if {"epochs", "minutes"} & {*overrides}
            else saved_config
        )
        config = apply_overrides(
            base_config, {k: v for k, v in overrides.items() if k not in model_overrides}
        )
        saved_values = {"--arch": card.architecture} | asdict(saved_config) | asdict(model_config)
        requested_values = {"--arch": name or card.architecture} | asdict(config)
        for key, value in (
            requested_values | asdict(apply_overrides(model_config, model_overrides))
        ).items():
            if key not in _MUTABLE_KEYS and value != saved_values[key]:
                raise UsageError(f"{path}: was started with {key} {saved_values[key]}, not {value}")
        return cls(
            network,
            card.architecture,
            config,
            model_config,
            card,
            data_digest=checkpoint["data"],
            bands=checkpoint["bands"],
            step_state=checkpoint["descent"],
            progress=progress,
        )

    def save(self, path: Path, step_state: dict[str, Any]) -> None:
        assert self.card
        run_state = {
            "recipe": asdict(self.config),
            "progress": vars(self.progress),
            "descent": step_state,
        }
        run_state |= {"version": VERSION, "data": self.data_digest, "bands": self.bands}  # type: ignore[dict-item]
        with write_atomically(path) as temporary_path:
            checkpoints.write_checkpoint(
                checkpoints.pack_checkpoint(self.network, self.card) | run_state, temporary_path
            )
