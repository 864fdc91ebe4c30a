"""Tell whether the target could have written some replies.

A token's excess is its surprise, the negative log-probability, less the entropy, which is the surprise that the target
expects of its own sample. The mean is 0 for its own text at the temperature that it is scored at, and lower for
colder text.

The limits below rest on these mean excesses in SmolLM2-135M-Instruct, each over 5 to 12 maths problems:

    Replies by                               Logged temperature   Excess         Result
    itself, greedy                           0                    -0.06 ± 0.02   kept
    itself, greedy                           none                 -0.50 ± 0.02   kept
    itself, at temperature 1                 none                 -0.04 ± 0.05   kept
    the same, after prompts of 800 tokens    none                  0.11 ± 0.11   kept, by the allowance
    people, in GSM8K                         none                  0.34 ± 0.06   refused
    SmolLM2-360M-Instruct, at temperature 1  none                  0.24 ± 0.06   refused, narrowly
    SmolLM2-360M-Instruct, greedy            0                     0.45 ± 0.06   refused
    SmolLM2-360M-Instruct, greedy            none                 -0.20 ± 0.03   kept, wrongly
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.target.likeness import Passage, answer_logits
from pipeline.target.spec import TargetSpec

MOST_REPLIES = 12
PROMPT_START = 64  # tokens that are kept of a long prompt
PROMPT_END = 320
REPLY_TOKENS = 64
MOST_EXCESS = 5.0  # nats. A few tokens are far off in any log: a call was written anew, or text tokenised otherwise.
FOREIGN_EXCESS = 0.05
COLDEST = 0.3  # below it, the near ties that rounding turns would count
STANDARD_ERRORS = 2.5
CUT_ALLOWANCE = 0.25  # for a reply whose prompt the target sees only in part


@dataclass(frozen=True)
class Logged(Passage):
    temperature: float  # that was logged, or else 1

    @property
    def scoring_temperature(self) -> float:
        """One that is too warm only makes the check more lenient."""
        return max(self.temperature, 1 if self.unseen else COLDEST)

    @property
    def unseen(self) -> list[int]:
        """The middle of a long prompt, which the target is not shown."""
        return self.prompt[PROMPT_START:-PROMPT_END]

    @property
    def shown(self) -> Passage:
        prompt = self.prompt[:PROMPT_START] + self.prompt[PROMPT_START:][-PROMPT_END:]
        return Passage(prompt, self.answer[:REPLY_TOKENS])


@dataclass(frozen=True)
class Excess:
    mean: float  # nats a token
    error: float  # its standard error
    tokens: int

    @classmethod
    def of(cls, each: Tensor) -> "Excess":
        return cls(float(each.mean()), float(each.std(correction=0)) / len(each) ** 0.5, len(each))

    @property
    def is_foreign(self) -> bool:
        return self.mean > FOREIGN_EXCESS + STANDARD_ERRORS * self.error


def excess_of_each(target: TargetSpec, replies: list[Logged]) -> list[Tensor]:
    """Return that of every token of each reply. The target runs once, on the CPU."""
    passages = [reply.shown for reply in replies]
    found = []
    for reply, shown, logits in zip(replies, passages, answer_logits(target, passages), strict=True):
        surprises = -(logits / reply.scoring_temperature).log_softmax(-1)
        entropy = torch.special.entr((-surprises).exp()).sum(-1)
        excess = surprises[range(len(shown.answer)), shown.answer] - entropy - CUT_ALLOWANCE * bool(reply.unseen)
        hidden = set(reply.unseen) - set(shown.prompt)  # the reply may have copied these
        found.append(excess.minimum(torch.tensor([0.0 if one in hidden else MOST_EXCESS for one in shown.answer])))
    return found
