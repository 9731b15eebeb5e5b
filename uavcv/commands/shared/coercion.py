"""Conversion of valid option values without pydantic, which is a quarter of the start-up time.

Typer imports pydantic for its first value. Any value that is not plainly valid is still left to
typer, so every error message is typer's.
"""

import math
import os
from contextlib import suppress
from enum import EnumType
from pathlib import Path
from typing import Any


class LazyValidationMixin:
    """For a typer command or group: a parameter builds its validator only if a value needs it."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            parameter.get_runtime_param = _Coercer
        return parameters


class _Coercer:
    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        descriptor = param.type_descriptor
        value_type, option = descriptor.item_type, descriptor.parameter_info
        with suppress(ValueError):
            if descriptor.is_variadic:
                return [_convert_value(item, value_type, option) for item in value]
            return _convert_value(value, value_type, option)
        return type(param).get_runtime_param(param).coerce(value, param=param, ctx=ctx)


def _convert_value(value: Any, value_type: Any, option: Any) -> Any:
    if value_type in (int, float) and option.has_number_range:
        number = (option.parser or value_type)(value)
        lower = -math.inf if option.min is None else option.min
        upper = math.inf if option.max is None else option.max
        if lower <= number <= upper:
            return number
    elif option.parser:
        return option.parser(value)
    elif value_type is str or isinstance(value_type, EnumType):
        return value_type(value)
    elif value_type is Path and (
        os.access(value, os.R_OK) or not (option.exists or os.access(value, os.F_OK))
    ):
        return Path(value)
    raise ValueError(value)
