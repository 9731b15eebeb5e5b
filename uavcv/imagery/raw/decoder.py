"""Lazy unpacking of a RAW file, and windowed development to linear RGB."""

import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rawpy

from uavcv.core.boxes import Array
from uavcv.core.errors import format_names, warn, wrap_read_errors
from uavcv.imagery.image import RawOptions
from uavcv.imagery.raw import dng, exposure
from uavcv.imagery.raw.lens import (
    Correction,
    GainMap,
    RectilinearWarp,
    SensorGrid,
    compute_shading_gain,
)
from uavcv.imagery.raw.sensor import Mosaic, RgbFrame, get_color_matrix, get_white_balance
from uavcv.imagery.windows import Window

MAX_RAW_PX = 250_000_000
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF's, by LibRaw's number.
_PEAK_SAMPLE_PX = 6_000_000  # The sample size for auto-exposure.
_FILE_TYPE = "camera RAW"


@dataclass(frozen=True)
class _Pipeline:
    """The development stages. Camera RGB comes from `mosaic`, or else from `frame`."""

    mosaic: Mosaic | None
    frame: RgbFrame | None
    corrections: list[Correction]
    matrix: Array


class RawDecoder:
    def __init__(self, path: Path, options: RawOptions) -> None:
        self.path = path
        self.options = options
        self._lock = threading.Lock()
        self._pipelines: dict[bool, _Pipeline] = {}
        with wrap_read_errors(path, _FILE_TYPE), path.open("rb") as file, rawpy.RawPy() as raw:
            _call_libraw(raw.open_file, str(path))
            sizes, self.dng = raw.sizes, dng.read_dng_info(file)
            if sizes.raw_width * sizes.raw_height > MAX_RAW_PX:
                raise ValueError(f"it is over {MAX_RAW_PX // 10**6} MP")
        self.orientation = _ORIENTATIONS[sizes.flip % 8]
        left, top = sizes.left_margin, sizes.top_margin
        self._visible = Window(left, top, left + sizes.width, top + sizes.height)
        self.active_area = self.dng.active_area if self.dng else self._visible
        bounds = Window(0, 0, self.active_area.width, self.active_area.height)
        x = sizes.crop_left_margin - left
        y = sizes.crop_top_margin - top
        declared_crop = Window(x, y, x + sizes.crop_width, y + sizes.crop_height)
        is_declared = (
            min(declared_crop.width, declared_crop.height) > 0
            and declared_crop.clip_to(bounds) == declared_crop
        )
        self.crop = self.dng.crop if self.dng else declared_crop if is_declared else bounds
        self.pixel_aspect = sizes.pixel_aspect

    @property
    def is_dewarped(self) -> bool:
        return bool(
            self.dng
            and any(isinstance(correction, RectilinearWarp) for correction in self.dng.corrections)
        )

    def close(self) -> None:
        with self._lock:
            self._pipelines = {}
            for name in ("_unpacked", "_sensor"):
                vars(self).pop(name, None)

    def can_bin(self, size: tuple[int, int]) -> bool:
        """Return whether each pixel at `size` covers a photosite of every color."""
        sensor = self.load_sensor()[0]
        period = sensor.period if isinstance(sensor, Mosaic) else 1
        return bool(sensor) and min(self.crop.width / size[0], self.crop.height / size[1]) >= period

    def load_sensor(self) -> tuple[Mosaic | RgbFrame | None, Array | None]:
        """Return the stored values, or None if only LibRaw supports them, and the color matrix."""
        with self._lock, wrap_read_errors(self.path, _FILE_TYPE):
            return self._sensor

    @cached_property
    def _sensor(self) -> tuple[Mosaic | RgbFrame | None, Array | None]:
        active_area, corner = self.active_area, (self.active_area.x0, self.active_area.y0)
        if self.dng and self.dng.skipped_opcodes:
            names = format_names(dict.fromkeys(self.dng.skipped_opcodes), 9)
            warn(f"{self.path}: these of its opcodes are skipped: {names}")
        if uncompressed := self.dng and self.dng.uncompressed:
            raw = _call_libraw(rawpy.imread, io.BytesIO(uncompressed.proxy_dng))
            corner = (0, 0)
            stored = np.asarray(
                np.memmap(self.path, "<u2", "r", uncompressed.offset, uncompressed.shape)
            )
        else:
            raw, stored = self._unpacked, self._unpacked.raw_image
        values = stored[active_area.y0 : active_area.y1, active_area.x0 : active_area.x1]
        matrix = get_color_matrix(raw)
        if matrix is None or values.shape[:2] != (active_area.height, active_area.width):
            return None, matrix
        if values.ndim == 3 and self.pixel_aspect == 1:
            return RgbFrame.from_linear_dng(raw, values), matrix
        is_standard = raw.color_desc == b"RGBG" and self.pixel_aspect == 1
        if not is_standard or len(raw.raw_pattern) not in (2, 4, 6):
            return None, matrix
        return Mosaic.from_libraw(raw, values, corner), matrix

    @cached_property
    def _unpacked(self) -> Any:
        _call_libraw((raw := rawpy.RawPy()).open_file, str(self.path))
        _call_libraw(raw.unpack)
        return raw

    def read_linear(self, window: Window, size: tuple[int, int]) -> Array:
        """Develop a window of the crop at `size`: the native size or one that `can_bin` allows."""
        step = self.crop.width / size[0], self.crop.height / size[1]
        grid = SensorGrid(self.crop[:2], step, (self.active_area.width, self.active_area.height))
        pipeline = self._get_pipeline(is_binned=step != (1, 1))
        return cv2.transform(
            self._read_corrected(pipeline, pipeline.corrections, grid, window), pipeline.matrix
        )

    def _read_corrected(
        self, pipeline: _Pipeline, corrections: list[Correction], grid: SensorGrid, window: Window
    ) -> Array:
        is_demosaiced = pipeline.mosaic and grid.step == (1, 1)
        if corrections and not (
            is_demosaiced
            and not any(isinstance(correction, RectilinearWarp) for correction in corrections)
        ):
            *earlier, last = corrections
            source = partial(self._read_corrected, pipeline, earlier, grid)
            if isinstance(last, RectilinearWarp):
                return last.read(source, window, grid)
            return source(window) * last.compute_gain(*grid.get_centers(window), grid.size)
        if grid.step != (1, 1) and (sensor := pipeline.mosaic or pipeline.frame):
            return sensor.read_binned(window, grid)
        sensor_window = Window(*np.add(window, self.crop[:2] * 2).tolist())
        sensor_grid = replace(grid, origin=(0, 0))
        if pipeline.mosaic:

            def compute_shading(outer: Window) -> Array:
                return compute_shading_gain(corrections, grid.size, *sensor_grid.get_centers(outer))

            return pipeline.mosaic.read_demosaiced(
                sensor_window, compute_shading if corrections else None
            )
        assert pipeline.frame
        levels = pipeline.frame.read_levels(*sensor_window.get_slices(Window(0, 0, *grid.size)))
        return levels * np.float32(1 / 65535)

    def _get_pipeline(self, is_binned: bool) -> _Pipeline:
        with self._lock, wrap_read_errors(self.path, _FILE_TYPE):
            if is_binned not in self._pipelines:
                pipeline = self._build_pipeline(is_binned)
                gain = 2**self.options.stops / self._estimate_peak(pipeline)
                self._pipelines[is_binned] = replace(pipeline, matrix=pipeline.matrix * gain)
            return self._pipelines[is_binned]

    def _build_pipeline(self, is_binned: bool) -> _Pipeline:
        sensor, matrix = self._sensor
        mosaic = sensor if isinstance(sensor, Mosaic) else None
        corrections = [
            correction.convert_to_rgb(mosaic.pattern)
            if mosaic and isinstance(correction, GainMap) and correction.is_mosaic_stage
            else correction
            for correction in (self.dng.corrections if self.dng else ())
        ]
        if (
            mosaic
            and matrix is not None
            and (is_binned or (mosaic.is_bayer and not self.options.use_ahd))
        ):
            return _Pipeline(mosaic, None, corrections, matrix)
        if not isinstance(sensor, RgbFrame):
            rgb = self._run_libraw_demosaic(is_camera_rgb=matrix is not None)
            sensor = RgbFrame(self._fit_to_active_area(rgb))
        return _Pipeline(None, sensor, corrections, np.eye(3) if matrix is None else matrix)

    def _run_libraw_demosaic(self, is_camera_rgb: bool) -> Array:
        """Return LibRaw's visible area as white-balanced 16-bit RGB."""
        raw, algorithms = self._unpacked, rawpy.DemosaicAlgorithm
        is_fast = np.shape(raw.raw_pattern) == (6, 6) and not self.options.use_ahd
        settings = rawpy.Params(
            # For X-Trans, these select one pass or three passes of Markesteijn's method.
            demosaic_algorithm=algorithms.PPG if is_fast else algorithms.AHD,
            output_color=rawpy.ColorSpace.raw if is_camera_rgb else rawpy.ColorSpace.sRGB,
            user_wb=get_white_balance(raw),
            gamma=(1, 1),
            output_bps=16,
            user_flip=0,
            no_auto_bright=True,
            adjust_maximum_thr=0,
        )
        return _call_libraw(raw.postprocess, settings)

    def _fit_to_active_area(self, rgb: Array) -> Array:
        """Undo LibRaw's stretch of non-square pixels, and pad its output to the active area."""
        visible, active_area = self._visible, self.active_area
        rgb = rgb if rgb.shape[2] == 3 else rgb.repeat(3, axis=2)
        if rgb.shape[:2] != (visible.height, visible.width):
            rgb = cv2.resize(rgb, (visible.width, visible.height), interpolation=cv2.INTER_AREA)
        if (intersection := visible.clip_to(active_area)) == active_area == visible:
            return rgb
        margins = (
            intersection.y0 - active_area.y0,
            active_area.y1 - intersection.y1,
            intersection.x0 - active_area.x0,
            active_area.x1 - intersection.x1,
        )
        return cv2.copyMakeBorder(
            rgb[intersection.get_slices(visible)], *margins, cv2.BORDER_REPLICATE
        )

    def _estimate_peak(self, pipeline: _Pipeline) -> float:
        """Return the linear value that maps to white: 1, unless auto-exposure is enabled."""
        if (clip_fraction := self.options.clip_fraction) is None:
            return 1.0
        size = self.active_area.width, self.active_area.height
        shading = partial(compute_shading_gain, pipeline.corrections, size)
        if pipeline.mosaic and pipeline.mosaic.is_bayer:
            peak = exposure.estimate_peak(pipeline.mosaic, pipeline.matrix, shading, clip_fraction)
        else:
            full_pipeline = self._build_pipeline(is_binned=False) if pipeline.mosaic else pipeline
            step = 1 + int((size[0] * size[1] / _PEAK_SAMPLE_PX) ** 0.5)
            gains = shading(*(np.arange(0.5, side, step) for side in size))
            assert full_pipeline.frame
            levels = full_pipeline.frame.read_levels(*[slice(None, None, step)] * 2)
            rgb = np.multiply(levels, gains, dtype=np.float32)
            peak = exposure.find_ranked_value(
                cv2.transform(rgb, pipeline.matrix / 65535), clip_fraction * rgb.size / 3
            )
        return min(max(peak, 1 / 256), 1.0)


def _call_libraw(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a rawpy function, converting LibRaw's errors to a ValueError with decoded text."""
    try:
        return function(*arguments)
    except (rawpy.LibRawError, OSError) as error:
        text = b" ".join(
            argument for argument in error.args if isinstance(argument, bytes)
        ).decode()
        is_truncated = isinstance(error, rawpy.LibRawIOError | rawpy.LibRawDataError)
        raise ValueError(
            "it is truncated or damaged" if is_truncated else text or str(error)
        ) from None
