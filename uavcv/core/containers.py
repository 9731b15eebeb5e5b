"""Outputs that are more than one layer in one file, and so cannot simply be replaced."""

import re
import zipfile
from pathlib import Path

from uavcv.core.errors import UavcvError, format_names
from uavcv.core.inputs import check_not_input, suspend_tracking

_SHAPEFILE_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
_SHAPEFILE_INDEX_SUFFIXES = (".qix", ".sbn", ".sbx", ".qpj")
_KML_GROUP_TAG = re.compile(rb"<(?:\w+:)?Folder[\s>]")


def check_no_other_layers(target: Path) -> None:
    """Reject an existing KML with several folders, or a KMZ that is more than a DJI mission."""
    suffix = target.suffix.lower()
    if suffix not in (".kml", ".kmz") or not target.is_file():
        return
    other_content = None
    with suspend_tracking(), target.open("rb") as file:
        if suffix == ".kml":
            group_count = sum(len(_KML_GROUP_TAG.findall(line)) for line in file)
            other_content = f"{group_count} KML folders" if group_count > 1 else None
        elif zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if not name.startswith("wpmz/")]
            other_content = format_names(names) if names else None
    if other_content:
        raise UavcvError(
            f"{target}: contains {other_content}, which would be lost; write to another name"
        )


def list_shapefile_parts(path: Path) -> list[Path]:
    """Return the existing files that accompany `path`, if it is a Shapefile."""
    suffixes = _SHAPEFILE_SUFFIXES + _SHAPEFILE_INDEX_SUFFIXES
    spellings = [*suffixes, *map(str.upper, suffixes)] if path.suffix.lower() == ".shp" else []
    return [part for part in map(path.with_suffix, spellings) if part.is_file()]


def check_shapefile_parts(target: Path) -> None:
    """Reject a Shapefile that would replace another file's sidecar, such as an image's .prj."""
    for part in list_shapefile_parts(target):
        check_not_input(part)
        if not target.exists():
            raise UavcvError(f"{target}: would replace {part}; write to another name")


def move_shapefile_parts(source: Path, target: Path) -> None:
    """Move the files that accompany `source`, and remove the stale indices of `target`."""
    if parts := list_shapefile_parts(source):
        check_shapefile_parts(target)
        for stale_part in list_shapefile_parts(target):
            stale_part.unlink(missing_ok=True)
        for part in filter(Path.exists, parts):
            suffix = part.suffix.upper() if target.suffix.isupper() else part.suffix
            part.replace(target.with_suffix(suffix))


def zip_shapefile(path: Path, stem: str) -> None:
    """Replace a Shapefile with a zip of its files, which are named `stem`. Ignore other files."""
    if parts := list_shapefile_parts(path):
        with zipfile.ZipFile(zip_path := path.with_suffix(".zip"), "w") as archive:
            for part in (path, *parts):
                archive.write(part, stem + part.suffix)
        zip_path.replace(path)
