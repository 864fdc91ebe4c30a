"""A job has two halves. Its identity is resolved once and stored, and its layout anew at each start."""

import math
from dataclasses import dataclass

import torch

from jobs.config.schema import Settings
from jobs.resolving.drafter import choose_drafter
from jobs.resolving.layout import Layout, resolve_layout
from pipeline.data.sampling.sampler import lot_rows
from pipeline.drafters.config import DrafterConfig
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class Rows:
    """The rows of states that are kept for a drafter."""

    most: int  # of one sample
    mean: float
    largest_session: int = 0
    all_sessions: int = 0


@dataclass(frozen=True)
class DataSize:
    samples: int  # to train on, without those held out. Each reply of a chat is one.
    longest: int  # in tokens
    rows: Rows | None = None  # where more is known than that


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
    def rows(self) -> Rows:
        data = self.identity.data
        return data.rows or Rows(data.longest, data.longest)

    @property
    def micro_batch_rows(self) -> int:
        """The most that one holds. A sample that is longer than the cap gets one to itself."""
        train = self.settings.train
        return min(max(train.row_tokens, self.rows.most), train.batch_size * self.rows.most)

    @property
    def usual_rows(self) -> int:
        """Those of a micro-batch that is no outlier."""
        return min(self.micro_batch_rows, max(self.settings.train.row_tokens, math.ceil(self.rows.mean)))

    @property
    def lot_rows(self) -> int:
        rows = self.rows
        return min(rows.all_sessions, max(rows.largest_session, lot_rows(self.settings.train.batch_size)))

    @property
    def extra_rows(self) -> int:
        """What the store must hold beyond usual micro-batches: one outlier, and a lot of sessions."""
        return self.micro_batch_rows - self.usual_rows + self.lot_rows

    @property
    def least_store_rows(self) -> int:
        return self.layout.window * self.usual_rows + self.extra_rows

    @property
    def store_rows(self) -> int:
        """The most that the stream has in flight: the next lot too, if the store has room for that."""
        return self.least_store_rows + self.lot_rows * (self.layout.window > 1)

    @property
    def micro_batch_tokens(self) -> int:
        """The rows that the store must hold, for each micro-batch of the window."""
        return math.ceil(self.least_store_rows / self.layout.window)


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
