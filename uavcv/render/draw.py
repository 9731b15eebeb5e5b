"""The `draw` pipeline: matches images with their objects, and chooses the output paths."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import shapely

from uavcv.core.class_names import deduplicate_names
from uavcv.core.detections import Detections
from uavcv.core.errors import UavcvError, warn
from uavcv.core.output import check_distinct_files, get_format_suffix, write_atomically
from uavcv.core.output_directory import OutputDirectory, compute_fingerprint
from uavcv.imagery.files import ImageSource, list_image_files
from uavcv.labels.class_map import polygonize_mask
from uavcv.labels.dataset import Dataset, Sample, merge_sample_parts
from uavcv.labels.layout import require_image_path
from uavcv.labels.legend import collect_colors
from uavcv.labels.pairing import ImagePathIndex, check_same_image, group_by_image
from uavcv.labels.projection import (
    iter_projected_samples,
    needs_projection,
    project_dataset,
    project_to_rasters,
)
from uavcv.labels.read import LabelReader, LabelSource
from uavcv.metrics.inputs import select_split_and_others
from uavcv.render.annotators import Panel
from uavcv.render.overlay_writer import OverlayWriter


@dataclass(frozen=True)
class DrawJob:
    writer: OverlayWriter
    images: Path | None = None
    ground_truth: Dataset | None = None
    captions: bool | None = None
    side_by_side: bool | None = None
    """Whether ground truth has a separate panel. If None, it has one only for land cover."""
    line_width_px: int | None = None
    centers: bool | None = None

    def iter_samples(self, parts: Iterable[Sample], name: str) -> Iterator[Sample]:
        """Yield each sample in pixel coordinates as soon as it is complete."""
        classes: list[str] = []  # In order of appearance, so that colors are stable.
        for sample in iter_projected_samples(merge_sample_parts(parts), name, self.images):
            classes = Dataset(name, [sample], classes).classes
            yield replace(sample, metadata={**sample.metadata, "classes": classes})

    def draw_to_file(self, sample: Sample, target: Path) -> Path:
        for part in (
            *list_image_files(source := self.get_image_path(sample)),
            *_list_mask_paths(panels := self.build_panels(sample)),
        ):
            check_distinct_files(target, part)
        with write_atomically(target) as temporary_path:
            self.writer.save(source, panels, sample.size, temporary_path, get_format_suffix(target))
        return target

    def draw_to_directory(
        self, sample: Sample, directory: OutputDirectory, base: Path, suffix: str | None
    ) -> Path:
        source = ImageSource(str(self.get_image_path(sample)), base)
        panels = self.build_panels(sample)
        suffix = suffix or (
            ".jpg" if get_format_suffix(source.path) in (".jpg", ".jpeg") else ".png"
        )
        is_inside = source.path.resolve().is_relative_to(base.resolve())
        name_source = (
            ImageSource(str(sample.mask.path), base) if sample.mask and not is_inside else source
        )
        target = directory.reserve_target(
            name_source.relative_path, suffix, source.path, source.has_shared_stem
        )
        for mask in _list_mask_paths(panels):
            check_distinct_files(target, mask)
        fingerprint = compute_fingerprint(
            list_image_files(source.path) + _list_mask_paths(panels),
            self.writer,
            *map(_hash_panel, panels),
        )
        save = partial(self.writer.save, source.path, panels, sample.size, suffix=suffix)
        directory.write_if_stale(target, fingerprint, save)
        return target

    def get_image_path(self, sample: Sample) -> Path:
        if sample.error:
            raise UavcvError(sample.error)
        return require_image_path(str(sample.image), self.images)

    def build_panels(self, sample: Sample) -> list[Panel]:
        target_sample = self._find_ground_truth(sample)
        datasets = [Dataset("", [sample]), *([self.ground_truth] if self.ground_truth else [])]
        colors = {
            name: c for dataset in datasets[::-1] for name, c in collect_colors(dataset).items()
        }
        colors |= sample.mask.colors if sample.mask else {}
        is_land_cover = bool(sample.mask) or "areas" in sample.metadata
        panel = Panel(
            sample, sample.metadata["classes"], colors, None, self.captions, is_land_cover
        )
        panel = replace(panel, line_width_px=self.line_width_px, centers=self.centers)
        if not target_sample:
            return [panel]
        if not (is_land_cover if self.side_by_side is None else self.side_by_side):
            return [replace(panel, ground_truth=polygonize_mask(target_sample).objects)]
        panel = replace(panel, classes=deduplicate_names([*panel.classes, *datasets[-1].classes]))
        target_panel = replace(
            panel,
            sample=target_sample,
            is_land_cover=is_land_cover or bool(target_sample.mask),
            title="ground truth",
        )
        return [replace(panel, title="predictions"), target_panel]

    @cached_property
    def _ground_truth_index(self) -> tuple[dict[str, Sample], ImagePathIndex]:
        targets_by_image = (
            group_by_image(project_dataset(self.ground_truth, self.images))
            if self.ground_truth
            else {}
        )
        return targets_by_image, ImagePathIndex(list(targets_by_image))

    @cached_property
    def _map_ground_truth(self) -> Sample | None:
        return next(
            filter(needs_projection, self.ground_truth.samples if self.ground_truth else ()), None
        )

    def _find_ground_truth(self, sample: Sample) -> Sample | None:
        if not self.ground_truth:
            return None
        if self._map_ground_truth:
            return project_to_rasters(
                self._map_ground_truth, [self.get_image_path(sample)], self.ground_truth.name
            )[0]
        targets_by_image, index = self._ground_truth_index
        if matched_image := index.find(str(sample.image)):
            check_same_image(
                self.get_image_path(sample), None, targets_by_image[matched_image], "ground truth"
            )
            return targets_by_image[matched_image]
        warn(f"{self.ground_truth.name}: has no ground truth for {sample.image}")
        return None


def read_for_drawing(
    reader: LabelReader, source: LabelSource, truth_path: Path | None
) -> tuple[Iterable[Sample], Dataset | None]:
    """Return the streamed objects and the ground truth. `--split` applies to both."""
    if not truth_path:
        return reader.read_parts(source), None
    full_dataset = replace(reader, format=None, split=None, label_field=None).read_dataset(
        truth_path
    )
    if not reader.split or (
        not full_dataset.splits and isinstance(source, Path) and source.is_dir()
    ):
        return reader.read_parts(source), full_dataset
    ground_truth, other_paths = select_split_and_others(full_dataset, reader.split)
    parts = (
        part
        for part in replace(reader, split=None).read_parts(source)
        if part.split in (None, *ground_truth.splits)
        and not (part.image and Path(part.image).resolve() in other_paths)
    )
    if (first_part := next(parts, None)) is None:
        name = source if isinstance(source, Path) else "stdin"
        raise UavcvError(f"{name}: shares no image with the {reader.split} split of {truth_path}")
    return chain([first_part], parts), ground_truth


def _list_mask_paths(panels: list[Panel]) -> list[Path]:
    return [panel.sample.mask.path for panel in panels if panel.sample.mask]


def _hash_panel(panel: Panel) -> str:
    legend = panel.sample.mask and panel.sample.mask.legend
    digest = hashlib.sha256(
        repr((replace(panel, sample=Sample(None), ground_truth=None), legend)).encode()
    )
    for objects in (panel.sample.objects, panel.ground_truth or Detections.from_arrays()):
        labels = repr([objects.labels.tolist(), shapely.to_wkb(objects.polygons).tolist()]).encode()
        digest.update(objects.boxes.tobytes() + objects.scores.tobytes() + labels)
    return digest.hexdigest()
