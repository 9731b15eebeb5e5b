"""Identification of spectral bands by their descriptions and wavelengths."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple


class SpectralBand(NamedTuple):
    pattern: str
    """Matches a description whose words are lowercase and separated by single spaces."""
    min_nm: float
    center_nm: float
    max_nm: float


# In matching order: "red edge" and "thermal infra red" also contain "red".
SPECTRAL_BANDS = {
    "thermal": SpectralBand(r"\b(thermal|lwir|tirs?|temperature)\b", 7000, 11_000, 15_000),
    "swir": SpectralBand(r"\b(swir|short ?wave)\b", 1400, 1610, 2500),
    "rededge": SpectralBand(r"\b(red ?edge|edge|reg?)\b", 695, 720, 755),
    "nir": SpectralBand(r"\b(n?ir|(near)? ?infra ?red)\b|^n$", 760, 840, 950),
    "coastal": SpectralBand(r"\b(coastal|aerosol)\b", 400, 430, 440),
    "red": SpectralBand(r"\bred\b|^r$", 620, 660, 690),
    "green": SpectralBand(r"\bgreen\b|^g$", 520, 555, 590),
    "blue": SpectralBand(r"\bblue\b|^b$", 440, 475, 510),
}
_WAVELENGTH = re.compile(r"(\d+(?:\.\d+)?)[\s_]*(nm|nanomet|[uµμ]m|micro)", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\d.])\d{3,5}(?:\.\d+)?(?!\d)")
_TAG_NAME = re.compile(r"(cent(er|ral)_?)?wavelength(_[nu]m)?", re.IGNORECASE)
_MAX_MICROMETERS = 20


def classify_band(description: str) -> str | None:
    """Return the key of `SPECTRAL_BANDS` that `description` names.

    >>> [classify_band(text) for text in ("Blue-444", "RedEdge", "band3_red", "R 650nm", "B4")]
    ['blue', 'rededge', 'red', 'red', None]
    """
    text = _NUMBER.sub("", _WAVELENGTH.sub("", description))
    if re.fullmatch(r"[Bb]\W?\d+\w?", text.strip()):  # A band number, not blue.
        return None
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower()))
    matches = (name for name, band in SPECTRAL_BANDS.items() if re.search(band.pattern, words))
    return next(matches, None)


def parse_wavelength_nm(description: str, tags: Mapping[str, str]) -> float | None:
    """Return a band's center wavelength, from its GDAL or ENVI `tags` or else its description.

    >>> [parse_wavelength_nm(text, {}) for text in ("Red-650", "(0.65 Micrometers)", "Band 400")]
    [650.0, 650.0, None]
    """
    texts = [text for key, text in tags.items() if _TAG_NAME.fullmatch(key)]
    texts += [match[1]] if (match := _WAVELENGTH.search(description)) else []
    texts += _NUMBER.findall(description) if classify_band(description) else []
    for text in texts:
        with suppress(ValueError):
            value = float(match[1] if (match := _WAVELENGTH.search(text)) else text)
            return round(value * 1000 if value < _MAX_MICROMETERS else value, 3)
    return None


def find_band_index(
    name: str, band_names: Sequence[str], wavelengths_nm: Sequence[float | None]
) -> int | None:
    """Return the zero-based index of the band that best matches `SPECTRAL_BANDS[name]`."""
    target, candidates = SPECTRAL_BANDS[name], []
    for index, band_name in enumerate(band_names):
        wavelength_nm = wavelengths_nm[index] if wavelengths_nm else None
        is_in_range = target.min_nm <= (wavelength_nm or 0) <= target.max_nm
        if (band_type := classify_band(band_name)) == name or (is_in_range and not band_type):
            distance_nm = abs((wavelength_nm or target.center_nm) - target.center_nm)
            candidates.append((not band_type, distance_nm, len(band_name), index))
    return min(candidates)[-1] if candidates else None
