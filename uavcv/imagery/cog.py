"""Writing of Cloud Optimized GeoTIFFs, by window."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil

from uavcv.core.output import make_temporary_name
from uavcv.imagery.image import Pixels
from uavcv.imagery.profile import RasterProfile
from uavcv.imagery.raster import use_gdal_env
from uavcv.imagery.tiff import open_compressed_writer
from uavcv.imagery.windows import Window


def save_cog(
    path: Path,
    size: tuple[int, int],
    dtype: Any,
    profile: RasterProfile,
    windows: Iterable[tuple[Window, Pixels]],
    strip_rows: int | None = None,
) -> None:
    """Write `windows`, with overviews. If they span the width, `strip_rows` divides their height.

    The format puts the overviews first, so GDAL copies it from a temporary file beside `path`.
    """
    source = path.with_name(make_temporary_name(".tif"))
    try:
        with open_compressed_writer(source, size, dtype, profile, strip_rows=strip_rows) as write:
            for window, pixels in windows:
                write(window, pixels)
        options = {"compress": "deflate", "level": 1, "predictor": "yes", "bigtiff": "if_safer"}
        with use_gdal_env():
            rasterio.shutil.copy(
                source.absolute(), path.absolute(), driver="COG", resampling="average", **options
            )
    finally:
        source.unlink(missing_ok=True)
