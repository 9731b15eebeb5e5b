"""Parameter counts and FLOPs of architectures."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uavcv import __version__, nn
from uavcv.core.cache import get_cache_directory, load_or_compute
from uavcv.core.model_card import ModelCard
from uavcv.core.output import create_temporary_directory
from uavcv.core.output_directory import compute_fingerprint
from uavcv.nn.config import PUBLISHED_CLASS_COUNTS, ModelConfig, get_architecture_task, get_family
from uavcv.training.presets import Preset, resolve_configs


class UntrainedModel:
    """An untrained architecture. PyTorch is imported only if its complexity is not cached."""

    def __init__(
        self, name: str, class_count: int | None, image_size: int, options: Mapping[str, str]
    ) -> None:
        self.model_config: ModelConfig = resolve_configs(name, Preset(), options, {})[1]
        names = tuple(map(str, range(class_count or PUBLISHED_CLASS_COUNTS[get_family(name)])))
        task = get_architecture_task(name)
        family_options = self.model_config.get_options(name)
        self.card = ModelCard(
            names, image_size, architecture=name, design=family_options or None, task=task
        )

    def get_complexity(self) -> dict[str, Any]:
        source_paths = sorted(Path(nn.__file__).parent.rglob("*.py"))
        key = compute_fingerprint(source_paths, __version__, self.card)
        return load_or_compute(
            get_cache_directory("sizes") / f"{key}.json",
            self._measure_complexity,
            lambda path: json.loads(path.read_bytes()),
            lambda path, complexity: path.write_text(json.dumps(complexity)),
        )

    @contextmanager
    def export_temporarily(self) -> Iterator[Path]:
        from uavcv.nn.onnx_export import export_onnx

        with create_temporary_directory() as temporary_directory:
            export_onnx(
                self._build_network(), self.card, path := temporary_directory / "blank.onnx"
            )
            yield path

    def _build_network(self) -> Any:
        from uavcv.nn.architectures import build_network

        return build_network(str(self.card.architecture), len(self.card.classes), self.model_config)

    def _measure_complexity(self) -> dict[str, Any]:
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        from uavcv.nn.onnx_export import InferenceModule

        network, image_size = self._build_network(), self.card.tile_px
        module = InferenceModule(network, self.card)
        # On `meta`, only shapes are computed. A DETR's NMS needs real values.
        device = "cpu" if module.side_px else "meta"
        module.to(device)
        if not module.side_px:
            module.network.model[-1].stride = network.stride
        with FlopCounterMode(display=False) as counter:
            module(torch.zeros(1, 3, image_size, image_size, device=device))
        return {
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "parameters_folded": sum(parameter.numel() for parameter in module.parameters()),
            "gflops": round(counter.get_total_flops() / 1e9, 2),
        }
