"""Case-insensitive class names, and the color type."""

import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

Color = tuple[int, int, int]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Remove case-insensitive duplicates, keeping the first spelling of each name."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.casefold(), name)
    return list(spellings.values())


def fold_names(names: Iterable[str]) -> set[str]:
    return {name.casefold() for name in names}


def fold_keys[Value](values_by_name: Mapping[str, Value]) -> dict[str, Value]:
    return {name.casefold(): value for name, value in values_by_name.items()}


def rename_all(names: Iterable[str], new_names: Mapping[str, str]) -> list[str]:
    """Replace each name that `new_names`, whose keys are case-folded, contains."""
    return [new_names.get(name.casefold(), name) for name in names]


def rename_keys[Value](
    values_by_name: Mapping[str, Value], new_names: Mapping[str, str]
) -> dict[str, Value]:
    return dict(zip(rename_all(values_by_name, new_names), values_by_name.values(), strict=True))


def find_missing_names(names: Iterable[str], available: Iterable[str]) -> list[str]:
    """Return the `names` that are not in `available`, ignoring case."""
    folded = fold_names(available)
    return [name for name in names if name.casefold() not in folded]


def has_similar_name(names: Iterable[str], available: Iterable[str]) -> bool:
    """Return whether any of `names` may be a misspelling of a name in `available`."""
    folded = fold_names(available)
    return any(get_close_matches(name, folded, cutoff=0.8) for name in fold_names(names))


def normalize_name(name: str) -> str:
    """Return one spelling for names that look the same, as macOS or a web page may write them.

    >>> normalize_name("che\\u0302ne\\xa0vert") == "ch\\xeane vert"
    True
    """
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")
