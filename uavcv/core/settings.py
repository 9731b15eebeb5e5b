"""`--set KEY=VALUE`, for any dataclass of settings."""

import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from uavcv.core.errors import UsageError

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
NonNegativeFloat = Annotated[
    float, msgspec.Meta(ge=0, le=sys.float_info.max, description="a non-negative number")
]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, description="a non-negative integer")]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def check_bounds(settings: Any) -> None:
    """Raise if a field violates its `msgspec.Meta`, which has `ge` and `le` or a description."""
    for item in fields(settings):
        value = getattr(settings, item.name)
        for value_type in (item.type, *get_args(item.type)):
            if get_origin(value_type) is Annotated:
                try:
                    msgspec.convert(value, item.type)
                except msgspec.ValidationError:
                    meta = get_args(value_type)[1]
                    expected = meta.description or f"a number from {meta.ge} to {meta.le}"
                    raise UsageError(
                        f"--set {item.name}: expected {expected}, got {value!r}"
                    ) from None


def apply_overrides[Settings: Any](
    settings: Settings, overrides: Mapping[str, str], extra_keys: tuple[str, ...] = ()
) -> Settings:
    """Return a copy of `settings` with `overrides` parsed and applied. Tuples are comma-separated.

    `extra_keys` are keys that the caller handles, which are listed in the error for an unknown key.
    """
    hints = get_type_hints(type(settings))
    types = {item.name: hints[item.name] for item in fields(settings)}
    changes: dict[str, Any] = {}
    for key, text in overrides.items():
        if key not in types:
            raise UsageError(
                f"--set {key}: there is no such setting; try {', '.join([*types, *extra_keys])}"
            )
        value_type = (get_args(types[key]) or [types[key]])[0]
        is_list = get_origin(types[key]) is tuple
        if value_type is bool:
            if text.lower() not in _BOOLEANS:
                raise UsageError(f"--set {key}: expected true or false, got {text!r}")
            changes[key] = _BOOLEANS[text.lower()]
            continue
        try:  # Not msgspec, which accepts only JSON numbers and would reject `.5`.
            changes[key] = tuple(map(value_type, text.split(","))) if is_list else value_type(text)
        except ValueError:
            raise UsageError(f"--set {key}: expected {value_type.__name__}, got {text!r}") from None
    check_bounds(settings := replace(settings, **changes))
    return settings
