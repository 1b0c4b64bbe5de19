"""Seeded random streams, and the one way in which data is split."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import cycle

SPLITS = ("train", "validation", "test")


def stream(seed: int, *purpose: object) -> random.Random:
    """A random stream for one purpose, which no other draw disturbs."""
    return random.Random(repr((seed, *purpose)))


def split[Item](
    items: Iterable[Item], key: Callable[[Item], Hashable], deal: Sequence[str]
) -> dict[str, list[Item]]:
    """Deal items to the splits that `deal` names in turn. Those with one key go together."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    splits: dict[str, list[Item]] = {name: [] for name in SPLITS}
    for group, name in zip(groups.values(), cycle(deal)):
        splits[name] += group
    assert_disjoint(key, **splits)
    return splits


def assert_disjoint[Item](key: Callable[[Item], Hashable], **splits: Iterable[Item]) -> None:
    """A failure is a fault of the program: users' overlaps are removed or refused before this."""
    homes: dict[Hashable, str] = {}
    for name, items in splits.items():
        for item in items:
            if (home := homes.setdefault(key(item), name)) != name:
                raise AssertionError(f"{home} and {name} share {item!r}")
