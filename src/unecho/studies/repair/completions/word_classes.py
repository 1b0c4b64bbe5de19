"""Sets of words that a model takes to be alike, such as metals or years, read from its output embeddings."""

import torch
from accelerate.utils import align_module_device

from unecho.data.prompt import Prompt
from unecho.data.splits import stream
from unecho.engine.engine import Engine
from unecho.engine.tokens import Tokens

CLASS_SIZE, FEWEST_WORDS = 24, 8
_COMMON_TOKENS, _STEM_LETTERS = 32_000, 4


def word_classes(engine: Engine, tokens: Tokens, count: int, seed: int) -> list[list[str]]:
    """The neighbours of up to `count` random words."""
    words = _whole_words(tokens)
    head = engine.model.get_output_embeddings()
    with align_module_device(head):
        vectors = head.weight[list(words)].float().cpu()
    vectors = torch.nn.functional.normalize(vectors - vectors.mean(0))
    centres = stream(seed, "word classes").sample(range(len(words)), min(count, len(words)))
    nearest = (vectors[centres] @ vectors.T).topk(min(3 * CLASS_SIZE, len(words))).indices
    texts = list(words.values())
    classes = [_one_form_each([texts[number] for number in row])[:CLASS_SIZE] for row in nearest.tolist()]
    return [members for members in classes if len(members) >= FEWEST_WORDS]


def _whole_words(tokens: Tokens) -> dict[int, str]:
    """Words that are one token after a space, by that token."""
    pieces = (tokens.text(token).strip() for token in range(min(_COMMON_TOKENS, tokens.tokenizer.vocab_size)))
    words = sorted({piece for piece in pieces if piece.isalnum()})
    opening = Prompt.completion("", "It is", joining="verbatim")
    answers = tokens.answer_ids([opening] * len(words), [f" {word}" for word in words])
    return {ids[0]: word for word, ids in zip(words, answers, strict=True) if len(ids) == 1}


def _one_form_each(words: list[str]) -> list[str]:
    """Run and running would not be rival answers."""
    by_stem: dict[str, str] = {}
    for word in words:
        by_stem.setdefault(word.casefold().removesuffix("s")[:_STEM_LETTERS], word)
    return list(by_stem.values())
