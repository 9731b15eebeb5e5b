"""The frames that the tracks of a CVAT file refer to by number."""

import re
from collections.abc import Collection
from pathlib import Path

from uavcv.imagery.files import VIDEO_SUFFIXES, is_image
from uavcv.labels.entries import Size
from uavcv.labels.formats.safe_xml import Element
from uavcv.labels.layout import DatasetLayout, get_basename, get_directory, get_stem

MAX_FRAME_COUNT = 1_000_000
_FRAME_STEM = re.compile(r"frame_(\d+)", re.IGNORECASE)


def find_frame_images(
    layout: DatasetLayout, path: str, meta: Element, subset: str, labeled_frames: Collection[int]
) -> dict[int, str]:
    """Return the image of each frame of `subset`, with or without labels.

    The frames are exported images, else those of the task's video, else the task's own images.
    """
    images = _list_images(layout, path)
    if subset:  # A project's frames are in a directory for each subset.
        images = [image for image in images if subset in get_directory(image).split("/")]
    matches = ((_FRAME_STEM.fullmatch(get_stem(image)), image) for image in images)
    frames = {int(match[1]): image for match, image in matches if match}
    numbers = range(0) if subset else _list_frame_numbers(meta)
    if not subset and len(images) == len(numbers) and not frames.keys() >= set(labeled_frames):
        return dict(zip(numbers, sorted(images), strict=True))  # CVAT sorts a task's images.
    video = None if frames or subset else _find_video(layout, path, meta)
    for number in labeled_frames if frames else {*numbers, *labeled_frames}:
        name = Path(path).parent / "images" / subset / f"frame_{number:06}.PNG"
        frames.setdefault(number, f"{video}#{number}" if video else name.as_posix())
    return dict(sorted(frames.items()))


def find_video_frame(layout: DatasetLayout, name: str) -> str | None:
    """Return the frame of the `--images` video that CVAT names `name`, such as `frame_000012`."""
    match = _FRAME_STEM.fullmatch(get_stem(name))
    if match and layout.images and layout.images.suffix.lower() in VIDEO_SUFFIXES:
        return f"{layout.images.as_posix()}#{int(match[1])}"
    return None


def get_frame_size(meta: Element, task_id: str | None) -> Size | None:
    tasks = (task for task in meta.iterfind(".//task") if task.findtext("id") == task_id)
    if (size := next(tasks, meta).find(".//original_size")) is None:
        return None
    return int(size.findtext("width", "0")), int(size.findtext("height", "0"))


def _list_images(layout: DatasetLayout, path: str) -> list[str]:
    directory = layout.images or Path(path).parent / "images"
    if directory.is_dir():
        return list(filter(is_image, layout.list_directory(directory)))
    return [image.as_posix() for image in Path(path).parent.iterdir() if is_image(image)]


def _list_frame_numbers(meta: Element) -> range:
    start, stop = (meta.findtext(f"*/{name}_frame", "").strip() for name in ("start", "stop"))
    step = re.search(r"step\s*=\s*([1-9]\d*)", meta.findtext("*/frame_filter", ""))
    numbers = range(int(start or 0), int(stop or -1) + 1, int(step[1]) if step else 1)
    if len(numbers) > MAX_FRAME_COUNT:
        raise ValueError(f"it has {len(numbers):,} frames, over the limit of {MAX_FRAME_COUNT:,}")
    return numbers


def _find_video(layout: DatasetLayout, path: str, meta: Element) -> str | None:
    if layout.images and layout.images.suffix.lower() in VIDEO_SUFFIXES:
        return layout.images.as_posix()
    name = get_basename(meta.findtext(".//source", "").strip())
    video = (layout.images or Path(path).parent) / name
    return video.as_posix() if video.suffix.lower() in VIDEO_SUFFIXES and video.is_file() else None
