"""The drafter's head in decoding, which reads the target's head as seldom as it can."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.target.cpu_products import frozen_linear
from pipeline.target.vocabulary import Vocabulary


class ProposalHead:
    """Holds products of the drafter's weights, so make another when those change."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary) -> None:
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._head = vocabulary.head if drafter.kept_head is None else drafter.kept_head
        self._head_input = drafter.served_head_input(self._head)

    def for_block(self, hidden: Tensor) -> Callable[[int, Tensor], Tensor]:
        """Take the states [B, K, H], and return a function from a slot and its previous tokens to scores [B, V]."""
        block_logits = cache(lambda: frozen_linear(hidden, self._head))

        def scores(slot: int, previous: Tensor) -> Tensor:
            state = hidden[:, slot]
            inputs = self._head_input(state, previous, self._vocabulary)
            # Where the previous token leaves the states alone, the head is read once for the whole block.
            logits = block_logits()[:, slot] if inputs.hidden is state else frozen_linear(inputs.hidden, self._head)
            return self._drafter.rerank(self._over_all_tokens(inputs.add_bias(logits)), state, previous)

        return scores

    def _over_all_tokens(self, logits: Tensor) -> Tensor:
        kept = self._drafter.kept_tokens
        if kept is None:
            return logits
        return logits.new_full((len(logits), len(self._vocabulary.head)), -torch.inf).index_copy_(1, kept, logits)
