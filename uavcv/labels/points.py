"""Handling of point labels in jobs that need an extent."""

from uavcv.core.class_names import fold_names
from uavcv.core.errors import UavcvError, format_names, warn
from uavcv.labels.dataset import Dataset


def drop_points(dataset: Dataset, hint: str) -> Dataset:
    """Drop the classes that are only points, such as landmarks beside boxes.

    Raises:
        UavcvError: If every object is a point, or if a class has both points and other shapes,
            since those points would become background. The message ends with `hint`.
    """
    objects = dataset.objects
    if not (is_point := objects.is_point).any():
        return dataset
    names = sorted(set(objects.labels[is_point]))
    message = f"{dataset.name}: {is_point.sum()} objects of {format_names(names)} are points"
    if is_point.all() or fold_names(names) & fold_names(set(objects.labels[~is_point])):
        raise UavcvError(f"{message}, expected boxes or polygons; {hint}")
    warn(f"{message}, and are omitted")
    return dataset.with_objects(objects, ~is_point)
