"""Messages name the command line's options. In Python, they name the API's parameters instead."""

import re

from uavcv.core.runtime import is_process_configured

_PARAMETERS = {
    "from": "format=",
    "picture-gsd": "image_gsd=",
    "raster": "rasters=",
    "centroids": "centroids=True",
    "force": "force=True",
    "fully-labelled": "fully_labelled=True",
    "only-run": "only_run=True",
    "no-background": "background=False",
    "no-register": "register=False",
    "truth": "ground_truth=",
} | {
    name: f"{name.replace('-', '_')}="
    for name in (
        *("bands", "classes", "conf", "device", "gsd", "precision"),
        *("images", "label-field", "legend", "rename", "split"),
        *("dem", "focal", "height", "pitch", "poses", "takeoff", "yaw"),
        *("dsm", "dtm", "max-shift", "white"),
        *("crs", "protocol", "task", "within"),
    )
}
# An option and any value: a placeholder, numbers, or one of the choices that messages name.
_OPTION = re.compile(
    r"(?<!\S)--(?P<name>[a-z-]+)(?![\w/]|\.\w)"
    r"(?: (?:(?P<value>[A-Z]{2}[\w=|]*|\d+(?:[.,]\d+)*)"
    r"|(?P<choice>cpu|cuda|f32|native|boxes|masks|dense))\b)?"
)


def translate_options(message: str) -> str:
    """Replace each option that has a parameter in `uavcv.api`, except on the command line.

    >>> translate_options("a.jpg: pass --height METERS, --device cpu, --force or --every")
    "a.jpg: pass height=METERS, device='cpu', force=True or --every"
    """
    return message if is_process_configured() else _OPTION.sub(_format_parameter, message)


def _format_parameter(match: re.Match[str]) -> str:
    if not (parameter := _PARAMETERS.get(match["name"])):
        return match[0]
    value = repr(match["choice"]) if match["choice"] else match["value"] or ""
    if "=" in value:
        value = f"{{{value.replace('=', ': ')}}}"
    return parameter + (f"({value})" if "," in value else value)
