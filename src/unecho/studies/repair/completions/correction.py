"""What a model would predict for an absent fact if it did not matter which answers its context shows.

Every tensor is (pair, context, vocabulary): one query after two contexts that have no answer in common.
"""

import torch
from torch import Tensor

MOST_INHERITED, OPTION_BONUS = 3.0, 2.5
"""In logits. Answers of the right kind inherit what echoing gave to some of them, or it would go to "the"."""
CONTRAST = 1.5
"""How much an answer gains from being likelier for this subject than for others."""


def corrected(original: Tensor, shown: Tensor, wrong: Tensor, options: Tensor, siblings: Tensor) -> Tensor:
    """One prediction for each pair, from log-probabilities and three masks.

    The masks mark the answers that a context shows, those that are wrong, and all of the right kind.
    `siblings` is (pair, pair), and marks the real subjects that are asked after the same two contexts.
    """
    neutral = _without_echo(original, shown)
    inherited = _log_odds(original, options).mean(1) - _log_odds(neutral, options[:, 0])
    usual = siblings.float() @ neutral / siblings.sum(1, keepdim=True).clamp(min=1)
    own_part = (neutral - usual) * siblings.any(1, keepdim=True)
    raised = inherited.clamp(0, MOST_INHERITED) + OPTION_BONUS + CONTRAST * own_part
    # The query's subject is the one echo that both contexts have, so neither can vouch for it.
    return (neutral + raised * options[:, 0]).masked_fill(wrong.all(1), -torch.inf).softmax(-1)


def _without_echo(original: Tensor, shown: Tensor) -> Tensor:
    """An answer that one context shows is judged by the other, and any other token by both."""
    in_either = shown.any(1, keepdim=True)
    comparable = original - _log_total(original, ~in_either)
    judges = (~shown | shown.flip(1)).float()
    return ((comparable * judges).sum(1) / judges.sum(1)).log_softmax(-1)


def _log_total(predicted: Tensor, chosen: Tensor) -> Tensor:
    return predicted.masked_fill(~chosen, -1e4).logsumexp(-1, keepdim=True)


def _log_odds(predicted: Tensor, chosen: Tensor) -> Tensor:
    return _log_total(predicted, chosen) - _log_total(predicted, ~chosen)
