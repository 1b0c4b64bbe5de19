"""How an attention head is named."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from unecho.errors import UnechoError, excerpt

_NAME = re.compile(r"L(\d+)H(\d+)", re.IGNORECASE)


class Head(NamedTuple):
    layer: int
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"L{self.layer}H{self.index}"

    @classmethod
    def parse(cls, name: str) -> "Head":
        match = _NAME.fullmatch(name.strip())
        if not match:
            raise UnechoError(f"{excerpt(name)} is not a head. Write heads like L5H1, counted from zero.")
        return cls(int(match[1]), int(match[2]))


def head_names(heads: str | Iterable[str]) -> list[str]:
    """Heads as typed (a comma list or a sequence), in their usual spelling and without repeats."""
    typed = heads.replace(",", " ").split() if isinstance(heads, str) else heads
    return list(dict.fromkeys(str(Head.parse(str(name))) for name in typed))
