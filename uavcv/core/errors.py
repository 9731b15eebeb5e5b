"""User-facing errors. The command line reports each as one line and an exit status."""

import errno
import os
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from uavcv.core.option_names import translate_options

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_hidden_prefixes: set[str] = set()


class UavcvError(Exception):
    """An operation failed. The message names the file, the cause and the remedy."""

    exit_status = 1

    def __str__(self) -> str:
        return strip_hidden_prefixes(translate_options(super().__str__()))


class UsageError(UavcvError):
    """The options are invalid, regardless of the input files' contents."""

    exit_status = 2


class GateError(UavcvError):
    """A metric is below its required threshold."""

    exit_status = 3


class UavcvWarning(UserWarning):
    """A condition that the user should know about but that does not invalidate the result."""


def warn(message: str) -> None:
    warnings.warn(strip_hidden_prefixes(translate_options(message)), UavcvWarning, stacklevel=2)


def hide_parent_directory(path: Path) -> None:
    """Name `path` and the files below it without its parent directory, in all later messages."""
    _hidden_prefixes.update((f"{path.parent}{os.sep}", f"{path.parent.as_posix()}/"))


def strip_hidden_prefixes(message: str) -> str:
    for prefix in tuple(_hidden_prefixes):
        message = message.replace(prefix, "")
    return message


def format_names(names: Iterable[object], max_count: int = 3) -> str:
    """Format up to `max_count` names for a message.

    >>> format_names("abcde")
    'a, b, c and 2 more'
    """
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return (", ".join(texts[:max_count]) or "none") + suffix


def format_size(size: Iterable[int] | None) -> str:
    """Format an image's width and height for a message."""
    return " x ".join(map(str, size or ()))


def describe_error(error: BaseException) -> str:
    """Describe the innermost chained exception on one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8; save it in that encoding"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    text = str(getattr(error, "strerror", None) or error)
    return " ".join(text.split())[:300] or type(error).__name__


@contextmanager
def wrap_read_errors(name: str | Path, file_type: str) -> Iterator[None]:
    """Convert any parser exception to a `UavcvError` that names the file and `file_type`."""
    try:
        yield
    except UavcvError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _NO_SPACE_ERRNOS:  # The enclosing writer reports it.
            raise
        # uavcv itself raises plain ValueErrors, whose messages may include a remedy.
        is_empty = type(error) is not ValueError and _is_empty(name)
        reason = "it is empty" if is_empty else describe_error(error)
        raise UavcvError(f"{name}: cannot be read as {file_type}: {reason}") from error


def _is_empty(name: str | Path) -> bool:
    return os.path.isfile(name) and not os.path.getsize(name)  # noqa: PTH113, PTH202


def require_extra(extra: str, modules: tuple[str, ...], purpose: str) -> None:
    """Raise with the install command unless all `modules` of the optional `extra` are present."""
    if not all(find_spec(module) for module in modules):
        raise UavcvError(f"{purpose} needs the '{extra}' extra: {format_install_command(extra)}")


def format_install_command(extra: str) -> str:
    """Name this interpreter, where pip finds uavcv installed and adds only the dependencies."""
    return f"{shlex.quote(sys.executable)} -m pip install 'uavcv[{extra}]'"
