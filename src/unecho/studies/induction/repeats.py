"""Built-in prompts in which a word repeats, for measuring and patching induction heads."""

import random
import re
from collections.abc import Callable, Hashable, Iterator
from itertools import cycle, islice
from string import Template, digits
from typing import Any, NamedTuple

from unecho.data.facts import packaged
from unecho.errors import UnechoError

_ATTEMPTS = 1000  # draws for one prompt before its template counts as used up
_POOL_SLOTS = ("first", "second", "answer", "stand_in")

_Words = dict[str, str]  # slot -> word


class Repeat(NamedTuple):
    """A text and the character spans of a word's first two occurrences.

    In a control, `second` is the span of another word that stands in for the second occurrence.
    """

    category: str
    text: str
    first: tuple[int, int]
    second: tuple[int, int]
    control: bool = False


class Pair(NamedTuple):
    """A prompt that calls for `gold`, and a corrupted one without the evidence for it.

    `gold` and `distractor` are literal continuations, with any leading space.
    """

    category: str
    clean: str
    corrupted: str
    gold: str
    distractor: str


class _Category(NamedTuple):
    name: str
    pool: str  # the word list of the repeated or copied word
    templates: list[str]
    control_name: str


def built_in_repeats(count: int, seed: int) -> list[Repeat]:
    """`count` prompts for each category, then their controls in the same order.

    Name orders alternate, so an even count balances them exactly.
    """
    repeats: list[Repeat] = []
    for category in _categories("repeats").values():
        matched = list(_distinct(category, _draw_repeat, _seen_by_second, count, f"repeats {seed}"))
        repeats += [prompt for prompt, _ in matched] + [control for _, control in matched]
    return repeats


def built_in_pairs(count: int, seed: int) -> list[Pair]:
    """`count` clean and corrupted prompts for each category, for activation patching."""
    pairs: list[Pair] = []
    for category in (_categories("repeats")["ioi"], *_categories("pairs").values()):
        draw = _draw_ioi_pair if category.name == "ioi" else _draw_copy_pair
        pairs += _distinct(category, draw, lambda pair: pair.clean, count, f"pairs {seed}")
    return pairs


def _categories(section: str) -> dict[str, _Category]:
    return {
        name: _Category(name, table["pool"], _templates(table), table.get("control_category", name))
        for name, table in packaged("repeats")[section].items()
    }


def _templates(table: dict[str, Any]) -> list[str]:
    if "orders" not in table:
        return table["templates"]
    return [template.replace("$names", order) for template in table["templates"] for order in table["orders"]]


def _distinct[Drawn](
    category: _Category,
    draw: Callable[[_Category, str, random.Random], Drawn | None],
    identity: Callable[[Drawn], Hashable],
    count: int,
    seed: str,
) -> Iterator[Drawn]:
    """One new draw from each template in turn. `draw` gives None when its words clash with the template."""
    rng = random.Random(f"{seed} {category.name}")  # its own stream, so categories cannot affect each other
    seen: set[Hashable] = set()
    for template in islice(cycle(category.templates), count):
        attempts = (draw(category, template, rng) for _ in range(_ATTEMPTS))
        drawn = next((one for one in attempts if one is not None and identity(one) not in seen), None)
        if drawn is None:
            raise UnechoError(
                f"The built-in {category.name} templates ran out after {len(seen):,} different prompts, "
                f"and {count:,} were asked for."
            )
        seen.add(identity(drawn))
        yield drawn


def _seen_by_second(matched: tuple[Repeat, Repeat]) -> str:
    """Attention is causal, so prompts that differ only after the second occurrence would score the same."""
    prompt, _ = matched
    return prompt.text[: prompt.second[1]]


def _draw_repeat(category: _Category, template: str, rng: random.Random) -> tuple[Repeat, Repeat] | None:
    """A prompt and its control."""
    unrepeated = _draw_words(category, _slots(template), rng)
    word, stand_in = unrepeated["first"], unrepeated["second"]
    prompt = _mark(category.name, template, unrepeated | {"second": word}, control=False)
    if _occurrences(word, prompt.text) != 2 or _occurrences(stand_in, prompt.text):
        return None
    return prompt, _mark(category.control_name, template, unrepeated, control=True)


def _draw_ioi_pair(category: _Category, template: str, rng: random.Random) -> Pair:
    """The ABC corruption of Wang et al. (2022): three new names take the place of the three mentions."""
    stand_ins = {"first": "stand_in1", "second": "stand_in2", "name": "stand_in3"}
    words = _draw_words(category, [*_slots(template), *stand_ins.values()], rng)
    clean = _fill(template, words | {"second": words["first"]})
    corrupted = _fill(template, words | {slot: words[other] for slot, other in stand_ins.items()})
    return Pair(category.name, clean, corrupted, f" {words['name']}", f" {words['first']}")


def _draw_copy_pair(category: _Category, template: str, rng: random.Random) -> Pair | None:
    """A B ... A, where the corrupted prompt has another word for B."""
    words = _draw_words(category, [*_slots(template), "stand_in"], rng)
    gold, distractor = words["answer"], words["stand_in"]
    clean, corrupted = _fill(template, words), _fill(template, words | {"answer": distractor})
    if distractor in clean or gold in corrupted:
        return None
    space = " " if " $answer" in template else ""
    return Pair(category.name, clean, corrupted, space + gold, space + distractor)


def _draw_words(category: _Category, slots: list[str], rng: random.Random) -> _Words:
    """A different word for every slot, so that fillers add no repeats of their own."""
    words: _Words = {}
    for slot in slots:
        kind = slot.rstrip(digits)
        listed = packaged("repeats")["words"][category.pool if kind in _POOL_SLOTS else kind]
        words[slot] = rng.choice([word for word in listed if word not in words.values()])
    return words


def _mark(category: str, template: str, words: _Words, *, control: bool) -> Repeat:
    first, second = _span(template, words, "first"), _span(template, words, "second")
    return Repeat(category, _fill(template, words), first, second, control)


def _span(template: str, words: _Words, slot: str) -> tuple[int, int]:
    start = len(_fill(template[: template.index(f"${slot}")], words))
    return start, start + len(words[slot])


def _slots(template: str) -> list[str]:
    return Template(template).get_identifiers()


def _fill(template: str, words: _Words) -> str:
    return Template(template).substitute(words)


def _occurrences(word: str, text: str) -> int:
    return len(re.findall(rf"\b{re.escape(word)}\b", text))
