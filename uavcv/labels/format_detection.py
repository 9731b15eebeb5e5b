"""Detection of the format of a label file or directory, by suffix and by content."""

from pathlib import Path

from uavcv.core.output import get_format_suffix
from uavcv.labels import stream, vector_layers
from uavcv.labels.formats import get_format_module
from uavcv.labels.layout import DatasetLayout, get_directory
from uavcv.labels.tables import TEXT_SUFFIXES, WORKBOOK_SUFFIXES

# In the order of detection for a directory.
_JSON_FORMATS = ("labelme", "coco", "createml", "labelstudio")
_TEXT_FORMATS = ("dota", "visdrone-mot", "mot", "visdrone")
DATASET_FORMATS = (*_JSON_FORMATS, "voc", "cvat", "masks", *_TEXT_FORMATS, "yolo")
_LAYER_SUFFIXES = (".gpkg", ".shp", ".fgb")
_FORMAT_BY_SUFFIX = {".xml": "voc", ".yaml": "yolo", ".yml": "yolo", ".txt": "yolo"}
_FORMAT_BY_SUFFIX |= dict.fromkeys(TEXT_SUFFIXES + WORKBOOK_SUFFIXES, "csv")
_FORMAT_BY_SUFFIX |= dict.fromkeys(vector_layers.SUFFIXES, "gis")
CANDIDATE_FORMATS = {
    ".json": _JSON_FORMATS,
    ".xml": ("cvat",),
    **dict.fromkeys(TEXT_SUFFIXES, ("labelstudio",)),
    ".txt": _TEXT_FORMATS,
}
LABEL_SUFFIXES = (*_FORMAT_BY_SUFFIX, ".json", ".geojson", *stream.SUFFIXES)
UNSUPPORTED_FILE_HINTS = (
    dict.fromkeys((".7z", ".rar", ".tar", ".tgz", ".gz"), "is an archive; unpack it")
    | dict.fromkeys((".shx", ".dbf", ".prj", ".cpg"), "is a part of a Shapefile; name the .shp")
    | dict.fromkeys((".qgz", ".qgs"), "is a QGIS project; export a layer as a GeoPackage")
)


def detect_format(layout: DatasetLayout) -> str | None:
    """Return the name of the format of `layout.path`, or None if a directory has no labels."""

    def find_format(format_names: tuple[str, ...]) -> str | None:
        return next(
            (
                format_name
                for format_name in format_names
                if get_format_module(format_name).is_format(layout)
            ),
            None,
        )

    if not layout.path.is_dir():
        suffix = get_format_suffix(layout.path)
        candidates = CANDIDATE_FORMATS.get(suffix, ()) if layout.path.is_file() else ()
        return find_format(candidates) or _FORMAT_BY_SUFFIX.get(suffix, "geojson")
    from uavcv.labels.formats import masks, yolo

    if yolo.has_config(layout):  # Roboflow's DOTA exports have one too.
        return "yolo" if yolo.has_label_files(layout) else find_format(("dota",)) or "yolo"
    if format_name := find_format(
        ("masks", *DATASET_FORMATS) if layout.legend else DATASET_FORMATS
    ):
        return (format_name == "masks" and find_format(("rasters",))) or format_name
    if list_object_files(layout):
        return "geojson"
    return find_format(("rasters",)) or (
        "masks" if masks.needs_legend(layout) else find_format(("folders",))
    )


def find_omitted_table(layout: DatasetLayout, object_paths: list[str]) -> str | None:
    """Return a CSV file whose directory has images, and no other object file in or below it."""
    directories = set(map(get_directory, object_paths))
    for path in list_tables(layout):
        prefix = get_directory(path)
        has_object_file = any(directory.startswith(prefix) for directory in directories)
        if not has_object_file and any(image.startswith(prefix) for image in layout.image_paths):
            return path
    return None


def list_tables(layout: DatasetLayout) -> list[str]:
    from uavcv.labels.formats import csv

    paths = layout.list_files(*TEXT_SUFFIXES)
    return [path for path in paths if Path(path).is_file() and csv.has_object_header(path)]


def list_object_files(layout: DatasetLayout) -> list[str]:
    return sorted(layout.list_files(".geojsonl", ".geojson", *_LAYER_SUFFIXES)) or list_tables(
        layout
    )
