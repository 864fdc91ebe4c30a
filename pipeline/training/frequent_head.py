"""A head over the frequent tokens only. The whole head is most of a step, and most of its rows are seldom right."""

import math
from dataclasses import replace

import numpy as np

from pipeline.blocks import Ints, MicroBatch, upload
from pipeline.losses.head import HeadInput, HeadOutput
from pipeline.losses.terms import Objective
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import Vocabulary

ROWS_AT_A_TIME = 1024  # the head's size is a multiple of this
WHOLE_HEAD_SHARE = 0.1  # of the steps


def needs_whole_head(step: int, steps: int, objective: Objective) -> bool:
    """The last steps teach the drafter about the rare tokens, and cross-entropy needs every label."""
    return step >= math.floor((1 - WHOLE_HEAD_SHARE) * steps) or bool(objective.terms.get("ce"))


def frequent_tokens(counts: Ints, coverage: float, target: TargetSpec) -> Ints | None:
    """Return the tokens that make up this share of the counts, the rarest last, or None if that would save little."""
    ranked = target.by_frequency(counts)
    needed = np.searchsorted(counts[ranked].cumsum(), coverage * counts.sum()) + 1
    size = math.ceil(needed / ROWS_AT_A_TIME) * ROWS_AT_A_TIME
    return ranked[:size] if 2 * size <= len(counts) else None


class FrequentHead:
    """Both distributions are then over these tokens. The rarest stands in for any other label, and so is a miss."""

    def __init__(self, tokens: Ints, whole: Vocabulary) -> None:
        self._tokens = upload(tokens, whole.head.device)
        self._rows = np.full(len(whole.head), len(tokens) - 1)
        self._rows[tokens] = np.arange(len(tokens))
        bias = None if whole.head_bias is None else whole.head_bias[self._tokens]
        self.vocabulary = replace(whole, head=whole.head[self._tokens], head_bias=bias)

    def narrowed(self, inputs: HeadInput, batch: MicroBatch) -> tuple[HeadInput, MicroBatch]:
        weight = inputs.bias_weight
        if weight is not None:
            inputs = replace(inputs, bias_weight=weight.index_select(0, self._tokens))
        return inputs, replace(batch, input_ids=self._rows[batch.input_ids])

    def widened(self, output: HeadOutput) -> HeadOutput:
        return replace(output, candidate_ids=self._tokens[output.candidate_ids])
