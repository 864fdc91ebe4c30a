"""A job has two halves. Its identity is resolved once and stored, and its layout anew at each start."""

import math
from dataclasses import dataclass

import torch

from jobs.config.schema import Settings
from jobs.resolving.drafter import choose_drafter
from jobs.resolving.layout import Layout, resolve_layout
from pipeline.drafters.config import DrafterConfig
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class DataSize:
    samples: int  # to train on, without those held out
    longest: int  # in tokens


@dataclass(frozen=True)
class Identity:
    """What is derived from the settings that decide the result."""

    drafter: DrafterConfig
    steps: int
    data: DataSize


@dataclass(frozen=True)
class Job:
    settings: Settings
    target: TargetSpec
    identity: Identity
    layout: Layout

    @property
    def is_scored(self) -> bool:
        return _is_scored(self.settings, self.identity)

    @property
    def token_bytes(self) -> int:
        """The size of one token's captured states: its taps and the final one."""
        drafter = self.identity.drafter
        return (len(drafter.taps) + 1) * drafter.hidden_size * getattr(torch, self.layout.dtype).itemsize

    @property
    def micro_batch_tokens(self) -> int:
        """The most that one holds. A sample that is longer than the cap gets one to itself."""
        train = self.settings.train
        longest = self.identity.data.longest
        return min(max(train.row_tokens, longest), train.batch_size * longest)


def resolve(settings: Settings, target: TargetSpec, data: DataSize, gpus: int, stored: Identity | None = None) -> Job:
    """A run keeps the identity that it has `stored`, whatever would be derived today."""
    identity = stored or Identity(choose_drafter(settings, target), steps_for(settings, data), data)
    layout = resolve_layout(settings, gpus, trains=True, scores=_is_scored(settings, identity))
    return Job(settings, target, identity, layout)


def steps_for(settings: Settings, data: DataSize) -> int:
    train = settings.train
    return train.steps or max(1, math.ceil(train.epochs * data.samples / train.batch_size))


def _is_scored(settings: Settings, identity: Identity) -> bool:
    return settings.eval.prompts > 0 and 0 < settings.eval.every < identity.steps
