"""Measurements, changes, gaps and zonal statistics."""

import math
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path

from uavcv.api.samples import (
    Samples,
    protect_inputs,
    read_parts,
    reject_failures,
)
from uavcv.core.arguments import (
    StrPath,
    check_choice,
    check_range,
)
from uavcv.core.detections import Feature
from uavcv.core.errors import UsageError
from uavcv.core.jobs import count_usable_cores
from uavcv.core.output import check_format, write_atomically
from uavcv.imagery.encoders import TIFF_SUFFIXES
from uavcv.labels.dataset import Sample, merge_sample_parts
from uavcv.metrics.groups import Evaluation


def save_vegetation_index(
    raster: StrPath,
    path: StrPath,
    *,
    index: str = "ndvi",
    bands: Mapping[str, int] | None = None,
    white: float | None = None,
) -> None:
    """Write a vegetation index as a float32 Cloud Optimized GeoTIFF, as `uavcv index` does.

    Args:
        index: "ndvi", "ndre", "gndvi" or "savi"; or for RGB, "exg", "vari" or "gli".
        bands: Band numbers from 1, as in `{"red": 3, "nir": 4}`. By default, bands are found by
            description or wavelength.
        white: For "savi", the value of 100% reflectance.
    """
    from uavcv.imagery.indices import INDICES, VegetationIndex

    check_choice("index", index, INDICES)
    check_range("white", white, 1e-6, math.inf)
    for number in (bands or {}).values():
        check_range("bands", number, 1, math.inf, Integral)
    check_format(target := Path(path), TIFF_SUFFIXES)
    source = VegetationIndex.from_file(Path(raster), index, bands or {}, white)
    inputs = [Sample(str(file)) for file in source.reader.image.files]
    with source.reader.image, protect_inputs(inputs, target), write_atomically(target) as output:
        source.save(output, count_usable_cores())


def measure_detections(
    samples: Samples | StrPath,
    *,
    rasters: Mapping[str, StrPath] | None = None,
    dsm: StrPath | None = None,
    dtm: StrPath | None = None,
) -> list[Sample]:
    """Add raster statistics and heights to objects or zones, as `uavcv measure` does.

    Read them as in `sample.objects.get_numeric_property("height_m")`.

    Args:
        rasters: Files by NAME, each of which adds NAME_mean, NAME_min, NAME_max and NAME_std.
            `FILE#N` selects band N.
        dsm: A surface model, which adds height_m.
        dtm: A terrain model. By default, heights are above the ground around each object.
    """
    from uavcv.analysis.measurement import Measurer

    paths = {name: Path(path) for name, path in (rasters or {}).items()}
    measurer = Measurer.from_paths(paths, Path(dsm) if dsm else None, Path(dtm) if dtm else None)
    return list(merge_sample_parts(measurer.run(read_parts(samples, "samples"))))


def compare_surveys(
    before: Samples | StrPath, after: Samples | StrPath, *, max_shift: float = 15
) -> list[Sample]:
    """Match two surveys, and give each object the property `change`, as `uavcv diff` does.

    Args:
        max_shift: The maximum offset between the surveys, in meters.
    """
    from uavcv.analysis.change import SurveyChange
    from uavcv.analysis.inventory import Inventory

    check_range("max_shift", max_shift, 0, 1000)
    earlier = Inventory.from_samples(read_parts(before, "before"), "before")
    later = Inventory.from_samples(read_parts(after, "after"), "after")
    change = SurveyChange.from_surveys(earlier, later, max_shift)
    return list(merge_sample_parts(change.iter_samples()))


def find_gaps(samples: Samples | StrPath, *, keep: bool = False) -> list[Sample]:
    """Return the missing plants of a plantation, labeled `gap`, as `uavcv gaps` does.

    Args:
        keep: If True, the result has the input objects too.
    """
    from uavcv.analysis import gaps
    from uavcv.analysis.inventory import Inventory

    inventory = Inventory.from_samples(read_parts(samples, "samples"), "samples")
    return list(merge_sample_parts(gaps.find_gaps(inventory, keep)))


def assess_detections(
    samples: Samples | StrPath,
    *,
    zones: StrPath | None = None,
    grid: float | None = None,
    group: str | None = None,
    scores: Evaluation | StrPath | None = None,
    confidence: float = 0.95,
    image_gsd: float | None = None,
) -> list[Feature]:
    """Return a GeoJSON Feature with the counts of each zone, cell or group, as `uavcv assess` does.

    Args:
        zones: A file of polygons.
        grid: The size of square cells in meters.
        group: As in `evaluate_predictions`. The objects need no locations.
        scores: An evaluation on a labeled sample, or its JSON file. Adds corrected counts.
        confidence: The confidence level of their intervals.
        image_gsd: With `group`, the resolution of unlocated images in meters per pixel.
    """
    from uavcv.analysis.assessor import Assessor
    from uavcv.analysis.correction import CountCorrection
    from uavcv.analysis.zones import Zones

    if sum(map(bool, (zones, grid, group))) != 1:
        raise UsageError("pass exactly one of zones, grid and group")
    check_range("grid", grid, 1e-6, math.inf)
    check_range("confidence", confidence, 0.5, 0.999)
    check_range("image_gsd", image_gsd, 1e-6, math.inf)
    correction = None
    if isinstance(scores, str | os.PathLike):
        correction = CountCorrection.from_file(Path(scores), confidence)
    elif scores:
        correction = CountCorrection.from_scores(scores.to_dict(), "scores", confidence)
    zone_set = Zones.from_file(Path(zones)) if zones else None
    assessor = Assessor(zone_set, grid, group, correction=correction, image_gsd_m=image_gsd)
    assessment = assessor.run(read_parts(samples, "samples"), reject_failures)
    return list(assessment.iter_features()) if assessment else []
