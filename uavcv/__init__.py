"""Detection, geolocation and evaluation of objects in drone imagery; see docs/python.md.

The public names are imported on first access, so that the command line starts without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uavcv.api import (
        Dataset,
        Detections,
        Detector,
        Evaluation,
        Image,
        Sample,
        assess_detections,
        compare_surveys,
        deduplicate_detections,
        draw_detections,
        evaluate_predictions,
        find_gaps,
        geolocate_detections,
        list_errors,
        load_dataset,
        load_detector,
        measure_detections,
        open_image,
        save_dataset,
        save_detections,
        save_mosaic,
        save_report,
        save_vegetation_index,
        segment_detections,
        track_detections,
    )
    from uavcv.core.errors import UavcvError, UavcvWarning
else:  # A type checker that saw `__getattr__` would accept any misspelled name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'uavcv' has no attribute {name!r}", name=name)
        module_name = "uavcv.core.errors" if name.startswith("Uavcv") else "uavcv.api"
        return getattr(import_module(module_name), name)


__version__ = "0.4.0"
__all__ = [
    "Dataset",
    "Detections",
    "Detector",
    "Evaluation",
    "Image",
    "Sample",
    "UavcvError",
    "UavcvWarning",
    "assess_detections",
    "compare_surveys",
    "deduplicate_detections",
    "draw_detections",
    "evaluate_predictions",
    "find_gaps",
    "geolocate_detections",
    "list_errors",
    "load_dataset",
    "load_detector",
    "measure_detections",
    "open_image",
    "save_dataset",
    "save_detections",
    "save_mosaic",
    "save_report",
    "save_vegetation_index",
    "segment_detections",
    "track_detections",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
