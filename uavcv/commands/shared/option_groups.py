"""Option groups, which typer lacks: several options that a command receives as one object.

A keyword-only parameter annotated `Annotated[T, OptionGroup(factory)]` is replaced by the
parameters of `factory`, and receives its result. A name that is declared twice is one option.
"""

from annotationlib import Format
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


@dataclass(frozen=True)
class OptionGroup:
    factory: Callable[..., Any]
    exclude: Collection[str] = ()
    """Parameters of `factory` that are not offered as options, and keep their defaults."""

    def exclude_options(self, *names: str) -> OptionGroup:
        return OptionGroup(self.factory, names)


def expand_option_groups(
    function: Callable[..., Any], exclude: Collection[str] = (), extra: Iterable[Parameter] = ()
) -> Any:
    """Return a wrapper of `function` that takes the options of its groups as keyword arguments.

    The `extra` options act through their callbacks, and are not passed to `function`.
    """
    options: dict[str, Parameter] = {}
    factories = {}
    # A factory's return type may be imported only for type checking.
    declared = signature(function, annotation_format=Format.FORWARDREF).parameters
    for name in (names := [name for name in declared if name not in exclude]):
        group = getattr(declared[name].annotation, "__metadata__", [None])[-1]
        if isinstance(group, OptionGroup):
            factories[name] = expand_option_groups(group.factory, group.exclude)
            options |= signature(factories[name]).parameters
        else:
            options[name] = declared[name].replace(kind=Parameter.KEYWORD_ONLY)
    options |= {option.name: option for option in extra}

    @wraps(function)
    def call_function(**values: Any) -> Any:
        groups = {name: factory(**values) for name, factory in factories.items()}
        return function(**{name: (values | groups)[name] for name in names})

    call_function.__annotations__ = {name: option.annotation for name, option in options.items()}
    setattr(call_function, "__signature__", Signature(list(options.values())))  # noqa: B010
    return call_function
