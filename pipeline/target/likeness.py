"""Tell from a model's greedy tokens alone whether it is the target.

A token's shortfall is how far its logit in the target lies below the highest. Rounding and quantisation turn near ties,
which fall short by little. Other weights also write tokens that the target would not.

The limits below rest on these figures for SmolLM2-135M-Instruct, on four maths prompts and on four others:

    Served in its place                 Mean shortfall   Other tokens   Result
    its weights rounded to FP8          0.01 and 0.01    5% and 4%      accepted
    rounded to 4 bits, in groups of 32  0.21 and 0.29    19% and 23%    a warning
    fine-tuned on 12 maths problems     0.58 and 0.07    22% and 11%    refused on maths, a warning on the others
    its base model                      0.99 and 1.23    19% and 21%    refused

It cannot see a model that differs only on other prompts, or only in long ones.
"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.target.first_layers import final_states
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary

Continue = Callable[[list[int], int], Awaitable[list[int]]]  # gives a prompt's greedy tokens, up to a number
MOST_PROMPTS = 8
PROMPT_ENDS = 48  # tokens that are kept at each end of a prompt
ANSWER_TOKENS = 48
ENOUGH_TOKENS = 192
NOTICEABLE_SHORTFALL = 0.03
FOREIGN_SHORTFALL = 0.5
FOREIGN_SHARE = 0.4


@dataclass(frozen=True)
class Distance:
    shortfall: float = 0.0  # the mean over all places
    share: float = 0.0  # of places, at which the target would have written another token

    @property
    def is_foreign(self) -> bool:
        return self.shortfall > FOREIGN_SHORTFALL or self.share > FOREIGN_SHARE

    @property
    def is_noticeable(self) -> bool:
        return self.shortfall > NOTICEABLE_SHORTFALL


@dataclass(frozen=True)
class Passage:
    prompt: list[int]
    answer: list[int]


async def write_passages(model: Continue, prompts: list[list[int]]) -> list[Passage]:
    passages: list[Passage] = []
    for whole in prompts:
        if sum(len(passage.answer) for passage in passages) < ENOUGH_TOKENS:
            prompt = whole[:PROMPT_ENDS] + whole[PROMPT_ENDS:][-PROMPT_ENDS:]
            passages.append(Passage(prompt, await model(prompt, ANSWER_TOKENS)))
    return passages


def answer_logits(target: TargetSpec, passages: list[Passage]) -> Iterator[Tensor]:
    """Yield the target's logits at each place of each answer. It runs once, on the CPU, for them all."""
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # or the console would get one for every few layers
    rows = [passage.prompt + passage.answer for passage in passages]
    padded = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    states = final_states(target, padded, torch.bfloat16)
    vocabulary = load_vocabulary(target, torch.device("cpu"), torch.float32)
    for own, passage in zip(states, passages, strict=True):
        yield vocabulary.teacher_logits(own[len(passage.prompt) - 1 :][: len(passage.answer)].float())


class Reference:
    """The shortfall of every token at each place of some answers."""

    def __init__(self, target: TargetSpec, passages: list[Passage]) -> None:
        self._passages = passages
        self._shortfalls = [logits.amax(-1, keepdim=True) - logits for logits in answer_logits(target, passages)]

    async def distance(self, model: Continue) -> Distance:
        """Where the model leaves an answer, it is put back on it and asked again, until it is known to be foreign."""
        so_far = Distance()
        places = sum(len(passage.answer) for passage in self._passages)
        for passage, shortfalls in zip(self._passages, self._shortfalls, strict=True):
            at = 0
            while at < len(passage.answer) and not so_far.is_foreign:
                for token in await model(passage.prompt + passage.answer[:at], len(passage.answer) - at):
                    shortfall = float(shortfalls[at, token])
                    so_far = Distance(so_far.shortfall + shortfall / places, so_far.share + (shortfall > 0) / places)
                    at += 1
                    if token != passage.answer[at - 1]:
                        break
        return so_far
