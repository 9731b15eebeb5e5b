"""Feature extraction from image crops."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from uavcv.core.archive import load_archive, save_archive
from uavcv.core.boxes import Array
from uavcv.core.cache import get_cache_directory, load_or_compute
from uavcv.core.errors import UavcvError, describe_error, wrap_read_errors
from uavcv.core.jobs import register_worker_factory
from uavcv.imagery.derived import InMemoryImage
from uavcv.imagery.normalization import estimate_white_level, to_float_image
from uavcv.models.backbone import Backbone
from uavcv.models.decoding import Float32Array
from uavcv.models.engines import Engine, choose_device, create_engine
from uavcv.models.upscaler import Upscaler, UpscalerWeights

ESRGAN = "esrgan"
_CACHE_NAME = "features-1"  # The number changes whenever the features do.
# Quarter turns, and whether mirrored. Ordered so that the first few differ as much as possible.
VIEW_TRANSFORMS = (
    (0, False),
    (1, False),
    (2, True),
    (3, True),
    (2, False),
    (3, False),
    (0, True),
    (1, True),
)


@dataclass(frozen=True)
class FeatureConfig:
    backbone: Backbone
    view_count: int = 1
    """The number of rotated and mirrored views over which features are averaged."""
    steps: tuple[str, ...] = ()
    """The enhancements applied to each crop, unless its image already has them."""
    upscaler: UpscalerWeights | None = None

    @staticmethod
    def get_default_view_count(backbone: Backbone) -> int:
        """Return 3, as nadir views have no orientation; 1 for spatial features, which blur."""
        return 1 if backbone.is_flat else 3

    @property
    def metadata(self) -> dict[str, Any]:
        upscaler = self.upscaler and self.upscaler.metadata
        return {
            "backbone": self.backbone.metadata,
            "views": self.view_count,
            "steps": self.steps,
            "upscaler": upscaler,
        }


class FeatureExtractor:
    """A thread-safe backbone with its preprocessing."""

    def __init__(
        self,
        config: FeatureConfig,
        device: str = "auto",
        jobs: int = 1,
        force_float32: bool = False,
    ) -> None:
        self.config, self._jobs, self.force_float32 = config, jobs, force_float32
        self._device = choose_device(device)
        self._upscaler = (
            Upscaler(config.upscaler, self._device, jobs, force_float32)
            if config.upscaler
            else None
        )
        register_worker_factory(self, FeatureExtractor, config, device, jobs, force_float32)

    @cached_property
    def _engine(self) -> Engine:
        backbone = self.config.backbone
        with wrap_read_errors(backbone.name, "a backbone"):
            on_cpu, graph = self._device == "cpu", backbone.graph
            engine = create_engine(graph, on_cpu, self._jobs, self.force_float32)
        engine.warm_up((1, backbone.side_px, backbone.side_px, 3))
        return engine

    def warm_up(self) -> None:
        """Compile the network now, so that this overlaps with reading the first images."""
        _ = self._engine

    def preprocess_crop(self, crop: InMemoryImage) -> Float32Array:
        """Enhance `crop`, resize it to the backbone's square input, and scale it to 0 to 1."""
        if steps := [step for step in self.config.steps if step not in crop.metadata.steps]:
            from uavcv.enhance.pipeline import enhance_crop

            if ESRGAN in steps and not self._upscaler:
                raise UavcvError(
                    f"{crop.path}: the model needs uavcv enhance --steps {','.join(steps)}"
                )
            crop = enhance_crop(crop, steps, self._upscaler)
        rgb = to_float_image(crop.pixels, estimate_white_level(crop), crop.nodata)
        side = self.config.backbone.side_px
        interpolation = cv2.INTER_AREA if min(rgb.shape[:2]) > side else cv2.INTER_LINEAR
        return cv2.resize(rgb, (side, side), interpolation=interpolation)

    def preprocess_float16(self, crop: InMemoryImage) -> Array:
        """Preprocess to float16, which halves the memory and keeps 11 bits of precision."""
        return self.preprocess_crop(crop).astype(np.float16)

    def __call__(self, crop: InMemoryImage) -> Float32Array:
        rgb, rows = self.preprocess_crop(crop), []
        for quarter_turns, is_mirrored in VIEW_TRANSFORMS[: self.config.view_count]:
            view = np.rot90(rgb, quarter_turns)[:, :: -1 if is_mirrored else 1]
            try:
                with self._engine.run(np.ascontiguousarray(view)[None]) as outputs:
                    rows.append(outputs[0][0].astype(np.float32))
            except (RuntimeError, ValueError) as error:
                raise UavcvError(
                    f"{self.config.backbone.name}: cannot be run: {describe_error(error)}"
                ) from error
        return np.mean(rows, axis=0)

    def extract_cached(self, crop: InMemoryImage) -> Float32Array:
        """Extract features, cached on disk by a digest of the pixels and all settings."""
        config, pixels = self.config, crop.pixels
        config_key = (
            config.backbone.digest,
            config.backbone.version,
            config.view_count,
            config.steps,
            self._upscaler,
            self.force_float32,
        )
        image_key = (self._device, crop.metadata, crop.nodata, pixels.rgb.shape, pixels.rgb.dtype)
        checksum = hashlib.sha256(repr((config_key, image_key)).encode())
        for array in (pixels.rgb, *([] if pixels.valid_mask is None else [pixels.valid_mask])):
            checksum.update(np.ascontiguousarray(array).data)
        return load_or_compute(
            get_cache_directory(_CACHE_NAME) / f"{checksum.hexdigest()[:32]}.npz",
            lambda: self(crop),
            lambda path: load_archive(path, 1, "features")[1]["features"],
            lambda path, features: save_archive(path, {"version": 1}, {"features": features}),
        )
