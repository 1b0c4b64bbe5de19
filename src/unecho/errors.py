"""Errors that are the input's fault and not the program's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UnechoError(ValueError):
    """Something that the user can put right. The message names the cause and the place."""


class Unsupported(UnechoError):
    """This data or model cannot support one analysis. A run records why and goes on with the rest."""


def excerpt(text: str, length: int = 60) -> str:
    """A user's text, quoted and short enough for a message."""
    return repr(text if len(text) <= length else text[:length] + "...")


def some(names: Iterable[object], most: int = 8) -> str:
    """A comma list that ends in a count once it gets long."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnechoError(
            f"This needs {error.name}. Install unecho with its {extra} extra: "
            f"pip install '.[{extra}]' in unecho's folder."
        ) from None
