"""COCO results lists, whose ids refer to the ground truth in a way that depends on the writer."""

from pathlib import Path
from typing import Any

from uavcv.core.errors import format_names, warn
from uavcv.labels.builder import DatasetBuilder
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.entries import ImageEntry
from uavcv.labels.formats.coco_annotations import AnnotationParser
from uavcv.labels.formats.coco_documents import Json, group_by_image, normalize_id
from uavcv.labels.layout import DatasetLayout, get_stem


def from_results(results: list[Json], name: str, ground_truth: Dataset | None) -> Dataset:
    """Read a results list, resolving its image and category ids in `ground_truth`."""
    ground_truth = ground_truth or Dataset("", [])
    builder = DatasetBuilder(DatasetLayout(Path(name), read_georef=False), "annotation")
    parser = AnnotationParser(builder, _resolve_categories(results, name, ground_truth))
    images_by_id = {key: image for image, key in ground_truth.image_ids.items()}
    # Ultralytics and YOLOv5 write the stem as the id, and a numeric stem as an integer.
    stems = (get_stem(str(sample.image)) for sample in ground_truth.samples)
    numeric_stems = {int(stem): stem for stem in stems if stem.isdecimal()}
    entries: dict[Any, ImageEntry] = {}
    for key, rows in group_by_image(results):
        if key not in entries:
            first = rows[0][1]
            image = None if _is_from_ultralytics(first) else images_by_id.get(key)
            image = image or first.get("file_name") or numeric_stems.get(key) or str(key)
            entries[key] = ImageEntry(len(entries), name, image, None, None)
            builder.entries.append(entries[key])
        builder.add_rows(entries[key], rows, parser.parse_annotation)
    samples = builder.build_dataset("coco").samples
    return Dataset(
        name,
        [sample if sample.error else Sample(sample.image, sample.objects) for sample in samples],
    )


def _is_from_ultralytics(result: Json) -> bool:
    """Return whether `image_id` is the stem of `file_name`, and so not an id of the truth."""
    stem = get_stem(str(result.get("file_name", "")))
    return bool(stem) and result["image_id"] == (int(stem) if stem.isdecimal() else stem)


def _resolve_categories(results: list[Json], name: str, ground_truth: Dataset) -> dict[Any, str]:
    """Return the class name of each category id. An id that cannot be resolved is its own name."""
    stated_names = {normalize_id(r["category_id"]): r.get("category_name") for r in results}
    ids, classes = stated_names.keys(), ground_truth.classes
    names = dict(ground_truth.category_ids)
    from_zero, from_one = dict(enumerate(classes)), dict(enumerate(classes, 1))
    if all(stated_names.values()):  # SAHI writes the model's ids, with their names.
        names = {}
    elif _is_from_ultralytics(results[0]) and 0 not in ids:  # It writes the class index plus 1.
        # For the COCO dataset itself, it writes that dataset's ids.
        names = names if 0 not in names and ids <= names.keys() else from_one
    elif not names and classes:
        if 0 in ids:
            names = from_zero
        elif len(classes) in ids:
            names = from_one
        elif ids <= from_one.keys():
            warn(
                f"{name}: its category ids ({format_names(ids)}) may count from 0 or from 1;"
                " name their classes with --rename ID=CLASS"
            )
    return {key: str(stated_names[key] or names.get(key, key)).strip() for key in ids}
