"""Recognition of the columns of a table of objects, under the names that other software uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from uavcv.labels.scores import SCORE_NAMES

type Names = tuple[str, ...]

# Keys are from `make_column_key`, in order of preference.
_IMAGE_KEYS = (
    "image imagepath filename imagename imagefile imagefilename filepath file imgpath imgname img"
    " photo imageid path images"
)
_LABEL_KEYS = (
    "label labelname classname categoryname class labels category species predlabel predclass"
)
_LABEL_KEYS += " predictedlabel predictedclass classid categoryid"
_WKT_KEYS = "geometry wkt geom thegeom wktgeom polygon polygonwktpix polygonwkt geometrywkt"
_BOX_KEYS = {
    "corners": ["x1 y1 x2 y2 x3 y3 x4 y4", "x0 y0 x1 y1 x2 y2 x3 y3"],
    "xyxy": [
        *("xmin ymin xmax ymax", "minx miny maxx maxy", "x0 y0 x1 y1", "x1 y1 x2 y2"),
        *("left top right bottom", "xtl ytl xbr ybr"),
    ],
    "xywh": ["xmin ymin w h", "left top w h", "x0 y0 w h", "x1 y1 w h"],
    "cxcywh": ["cx cy w h", "xc yc w h", "xcenter ycenter w h", "centerx centery w h"],
    "unanchored": ["x y w h"],
}
_LONLAT_KEYS = ("longitude latitude", "lon lat", "long lat", "lng lat")
_XY_KEYS = (
    *("x y", "easting northing", "east north", "utmx utmy", "utme utmn", "utmeasting utmnorthing"),
    *("pointx pointy", "xcoord ycoord", "coordx coordy", "xm ym", "xpx ypx", "pixelx pixely"),
    *("cx cy", "xcenter ycenter", "centerx centery"),
)
_BOX_PREFIX = re.compile(r"^(?:bbox|box|bb)(?=.)")
_SHORT_KEYS = {"width": "w", "height": "h"}


@dataclass(frozen=True)
class Columns:
    """The header name that has each role, if any has."""

    image: str | None
    label: str | None
    score: str | None
    box: Names
    box_encoding: str | None
    """A key of `_BOX_KEYS`. For `unanchored`, x and y may be the corner or the center."""
    bbox: str | None
    """Four numbers in one cell: a list, or Ultralytics' mapping from x1 to y2 or y4."""
    wkt: str | None
    xy: Names
    lonlat: Names
    crs: str | None
    angle: str | None

    @property
    def has_geometry(self) -> bool:
        return bool(self.box or self.bbox or self.wkt or self.xy or self.lonlat)


def make_column_key(name: str) -> str:
    """Return the letters and digits of a column name, without its unit in brackets.

    >>> make_column_key("X_min"), make_column_key("Easting (m)"), make_column_key("Centre X")
    ('xmin', 'easting', 'centerx')
    """
    return re.sub(r"[(\[].*|[\W_]", "", name.lower()).replace("centre", "center")


def find_columns(names: list[str]) -> Columns:
    by_key = {make_column_key(name): name for name in reversed(names)}

    def find_one(keys: str) -> str | None:
        return next(filter(None, map(by_key.get, keys.split())), None)

    # With `bbox_width`, a plain `width` is the image's.
    box_keys = {_BOX_PREFIX.sub("", key): by_key[key] for key in sorted(by_key, key=len)}
    box_keys |= {short: box_keys[key] for key, short in _SHORT_KEYS.items() if key in box_keys}
    box_keys |= {key: by_key[key] for key in _SHORT_KEYS.values() if key in by_key}
    groups = ((_find_group(box_keys, keys), encoding) for encoding, keys in _BOX_KEYS.items())
    box, encoding = next((group for group in groups if group[0]), ((), None))
    image = find_one(_IMAGE_KEYS)
    if encoding == "unanchored" and make_column_key(box[0]) != "x":  # makesense.ai's `bbox_x`.
        encoding = "xywh"
    elif encoding == "unanchored" and not image:  # A stem map, with crown widths and heights.
        box, encoding = (), None
    label = find_one(_LABEL_KEYS)
    is_yolov5 = {"class", "confidence"} <= by_key.keys() and "label" not in by_key
    is_index = is_yolov5 or make_column_key(label or "").endswith("id")
    return Columns(
        image,
        by_key.get("name", label) if is_index else label,
        find_one(" ".join(map(make_column_key, SCORE_NAMES))),
        box,
        encoding,
        find_one("bbox box"),
        find_one(_WKT_KEYS),
        _find_group(by_key, _XY_KEYS),
        _find_group(by_key, _LONLAT_KEYS),
        find_one("epsg crs srid"),
        find_one("angle rotation theta"),
    )


def _find_group(by_key: dict[str, str], groups: Iterable[str]) -> Names:
    """Return the names of the first group of space-separated keys that is complete."""
    keys = next((keys for keys in map(str.split, groups) if by_key.keys() >= set(keys)), [])
    return tuple(map(by_key.__getitem__, keys))
