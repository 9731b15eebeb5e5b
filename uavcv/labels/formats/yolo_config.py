"""The `data.yaml` and class lists of a YOLO dataset."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from uavcv.core.errors import UavcvError, wrap_read_errors
from uavcv.imagery.files import is_image
from uavcv.labels.alignment import deduplicate_raw_jpeg_pairs
from uavcv.labels.dataset import Defect, Severity
from uavcv.labels.layout import DatasetLayout, get_basename, parse_split_name, to_portable_path
from uavcv.labels.legend import CLASS_LIST_FILES, read_class_list

Config = dict[str, Any]
_SUFFIXES = (".yaml", ".yml")
_DEFAULT_STEMS = ("data", "dataset")


class Schema(NamedTuple):
    """The class names and the keypoint configuration needed to parse a row."""

    names: dict[int, str]
    keypoint_config_path: Path | None
    """The file that has `kpt_shape`, if rows end in keypoints."""


def find_config(layout: DatasetLayout) -> tuple[Path, Config] | None:
    paths = [
        path for path in map(Path, layout.list_files(*_SUFFIXES)) if path.parent == layout.root
    ]
    return next(_load_configs(paths), None)


def _load_configs(paths: list[Path]) -> Iterator[tuple[Path, Config]]:
    """Yield the files that have `names`, those with a default file name first."""
    for path in sorted(paths, key=lambda path: path.stem.lower() not in _DEFAULT_STEMS):
        import yaml  # Imported lazily: other formats do not need it.

        with wrap_read_errors(path, "YAML"):
            # BaseLoader returns strings and ignores tags: a class may be named "no" or "007".
            config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        if isinstance(config, dict) and "names" in config:
            yield path, config


def find_schema(layout: DatasetLayout, config_path: Path, config: Config) -> Schema:
    """Use `config`, or else the files in the dataset's subdirectories, or else those above it."""
    if config.get("names"):
        return _parse_schema(config_path, config, [])
    root = layout.root.absolute()
    directories = [root, root / "labels"]
    if not any(_read_schema(directory, root).names for directory in directories):
        directories += _list_nested_directories(layout)[:1]
    schemas = [_read_schema(directory, root) for directory in (*directories, *root.parents[:2])]
    names = next((schema.names for schema in schemas if schema.names), {})
    # A split's own class list does not say whether the rows have keypoints.
    paths = (schema.keypoint_config_path for schema in schemas if schema.names == names)
    return Schema(names, next(filter(None, paths), None))


def _list_nested_directories(layout: DatasetLayout) -> list[Path]:
    """List the subdirectories that name the classes, which must all agree."""
    class_lists = layout.list_files(".txt", ".names", ".labels")
    paths = [
        *layout.list_files(*_SUFFIXES),
        *(p for p in class_lists if get_basename(p) in CLASS_LIST_FILES),
    ]
    directories = sorted({Path(path).parent for path in paths})
    schemas = {directory: _read_schema(directory, directory) for directory in directories}
    named_directories = [directory for directory in directories if schemas[directory].names]
    for directory in named_directories[1:]:
        first, other = schemas[named_directories[0]], schemas[directory]
        has_same_rows = bool(first.keypoint_config_path) == bool(other.keypoint_config_path)
        if first.names != other.names or not has_same_rows:
            raise UavcvError(
                f"{layout.path}:"
                f" {named_directories[0]} and {directory} are YOLO datasets with different"
                " classes or keypoints; name one of them"
            )
    return named_directories


def _read_schema(directory: Path, root: Path) -> Schema:
    """Read the config in `directory` that applies to the dataset at `root`, or the class list."""
    paths = sorted(path for suffix in _SUFFIXES for path in directory.glob(f"*{suffix}"))
    for path in sorted(paths, key=lambda path: path.stem.lower() not in _DEFAULT_STEMS):
        is_default = path.stem.lower() in _DEFAULT_STEMS
        try:
            configs = [config for _, config in _load_configs([path])]
        except UavcvError:
            if is_default:
                raise
            continue  # Another program's file.
        for config in configs:
            if is_default or _has_split_entry_for(config, root, directory):
                return _parse_schema(path, config, read_class_list(directory))
    return _parse_schema(directory, {}, read_class_list(directory))


def _has_split_entry_for(config: Config, root: Path, directory: Path) -> bool:
    entries = (to_portable_path(entry) for _, _, entry in _list_entries(config))
    paths = filter(None, (_resolve_path(entry, directory, Path()) for entry in entries))
    return any(root == directory or root.name in ("labels", *path.parts) for path in paths)


def _parse_schema(path: Path, config: Config, default_names: list[str]) -> Schema:
    names = config.get("names") or default_names
    if isinstance(names, str):
        raise ValueError("'names' is not a list")
    entries = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(name and isinstance(name, str) for _, name in entries):
        raise ValueError("a class has no name")
    names_by_id = dict(sorted((int(class_id), name.strip()) for class_id, name in entries))
    return Schema(names_by_id, path if "kpt_shape" in config else None)


def _list_entries(config: Config) -> Iterator[tuple[str, str | None, str]]:
    """Yield the key, the split and the path of each entry.

    `splits` is uavcv's own key, for splits that Ultralytics' three cannot describe.
    """
    splits = {
        key: parse_split_name(key) for key in config if key.isalpha() and parse_split_name(key)
    }
    if isinstance(config.get("splits"), dict):
        config, splits = config["splits"], {key: key or None for key in config["splits"]}
    for key, split in splits.items():
        entries = [config[key]] if isinstance(config[key], str) else config[key]
        yield from ((key, split, entry) for entry in entries if entry not in ("", "null", "~"))


def list_images(
    layout: DatasetLayout, config_path: Path, config: Config
) -> tuple[list[tuple[str, str | None]], list[Defect]]:
    """Return each listed image with its split, and a defect for each entry without images."""
    images: list[tuple[str, str | None]] = []
    defects = []
    for key, split, entry in _list_entries(config):
        path = _resolve_path(
            to_portable_path(entry), config_path.parent, to_portable_path(config.get("path", ""))
        )
        if path is None:
            paths = []
        elif path.is_dir():
            paths = deduplicate_raw_jpeg_pairs(filter(is_image, layout.list_directory(path)))
        else:
            names = map(
                to_portable_path, filter(str.strip, path.read_text("utf-8-sig").splitlines())
            )
            paths = [
                (_resolve_path(name, path.parent, Path()) or name).as_posix() for name in names
            ]
        images += [(image, split) for image in paths]
        if paths or split == "test":  # Roboflow lists a test split even if it exported none.
            continue
        problem = "has no images" if path else "does not exist"
        message = f"{config_path}: {key} is '{entry}', which {problem}"
        if "roboflow" in config and split == "val":  # It is listed even if the project has none.
            defects.append(Defect(str(config_path), message, split, Severity.AUDIT))
        else:
            message += "; restore it, correct the entry, or select another split with --split"
            defects.append(Defect(str(config_path), message, split, Severity.ERROR))
    return images, defects


def _resolve_path(entry: Path, directory: Path, base: Path) -> Path | None:
    """Find a path that may come from another machine, or start with Roboflow's needless `..`."""
    suffixes = [Path(*entry.parts[start:]) for start in range(len(entry.parts))]
    nested_paths = [directory / suffix for suffix in suffixes if ".." not in suffix.parts]
    candidates = [*nested_paths[:1], directory / base / entry, directory / entry, *nested_paths[1:]]
    return next((Path(os.path.normpath(path)) for path in candidates if path.exists()), None)
