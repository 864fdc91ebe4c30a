"""The drafter's head in decoding, which reads the target's head as seldom as it can."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.target.cpu_products import Product, product_with
from pipeline.target.vocabulary import Vocabulary


class ProposalHead:
    """Holds products of the drafter's weights, so make another when those change."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, whole_head: Product | None = None) -> None:
        """`whole_head` is the product with the target's head, for a caller that has it already."""
        self._drafter = drafter
        self._vocabulary = vocabulary
        if drafter.kept_head is None:
            self._head = whole_head or product_with(vocabulary.head)
        else:
            self._head = product_with(drafter.kept_head)
        self._head_input = drafter.served_head_input(self._head)
        self._bias = cache(product_with)

    def for_block(self, hidden: Tensor) -> Callable[[int, Tensor], Tensor]:
        """Take the states [B, K, H], and return a function from a slot and its previous tokens to scores [B, V]."""
        block_logits = cache(lambda: self._head(hidden))

        def scores(slot: int, previous: Tensor) -> Tensor:
            state = hidden[:, slot]
            inputs = self._head_input(state, previous, self._vocabulary)
            # Where the previous token leaves the states alone, the head is read once for the whole block.
            logits = block_logits()[:, slot] if inputs.hidden is state else self._head(inputs.hidden)
            if inputs.bias_latent is not None:
                logits = logits + self._bias(inputs.bias_weight)(inputs.bias_latent)
            return self._drafter.rerank(self._over_all_tokens(logits), state, previous)

        return scores

    def _over_all_tokens(self, logits: Tensor) -> Tensor:
        kept = self._drafter.kept_tokens
        if kept is None:
            return logits
        return logits.new_full((len(logits), len(self._vocabulary.head)), -torch.inf).index_copy_(1, kept, logits)
