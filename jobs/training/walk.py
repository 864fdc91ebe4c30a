"""Held-out scores with no GPU set aside: the trainers walk the target's own answers, from captured states."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from actors.runtime.pool import Pool
from actors.stream import submit_capture
from actors.target_worker import TargetWorker
from actors.trainer import Trainer
from actors.trainer_group import TrainerGroup
from jobs.reporting.metrics import Metrics
from pipeline.blocks import MicroBatch
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sampling import Sampling
from pipeline.decoding.statistics import acceptance
from pipeline.errors import require


@dataclass(frozen=True)
class _Answer:
    batch: MicroBatch
    prompt_length: int
    sampled: bool


class Walk:
    def __init__(self, capturers: Pool[TargetWorker], requests: list[Request], options: DecodeOptions) -> None:
        """Have the target answer the requests, greedily and at temperature 1, without any grammar."""
        self._capturers = capturers
        self._is_greedy = options.sampling.greedy
        self._answers = []
        plain = [replace(request, grammar=None) for request in requests]
        shares = [plain[index :: len(capturers)] for index in range(min(len(plain), len(capturers)))]
        for sampled in (False, True):
            own_options = replace(options, sampling=Sampling(float(sampled)))
            calls = [capturers.submit(TargetWorker.continue_plainly, share, own_options) for share in shares]
            for share, call in zip(shares, calls, strict=True):
                for request, generation in zip(share, capturers.result(call), strict=True):
                    ids = np.array(request.input_ids + generation.output_ids)
                    batch = MicroBatch.of_sample(ids, np.ones(len(ids), bool), np.zeros(0, np.int64), proposals=1)
                    self._answers.append(_Answer(batch, len(request.input_ids), sampled))

    def score(self, trainers: TrainerGroup) -> Metrics:
        counts: dict[bool, list[list[float]]] = {False: [], True: []}
        for start in range(0, len(self._answers), len(trainers)):
            answers = self._answers[start : start + len(trainers)]
            for answer, result in zip(answers, self._walk(answers, trainers), strict=True):
                require(isinstance(result, list), f"A trainer could not score an answer ({result}).")
                require(np.isfinite(result).all(), "The target's states on an answer are not finite.")
                counts[answer.sampled].append(cast(list[float], result))
        greedy, sampled = (acceptance(counts[kind])["accept_length"] for kind in (False, True))
        return {
            "expected_greedy": greedy,
            "expected_sampled": sampled,
            "accept_length": greedy if self._is_greedy else sampled,
        }

    def _walk(self, answers: list[_Answer], trainers: TrainerGroup) -> list[list[float] | str]:
        """Give one answer to each rank."""
        calls = [
            submit_capture(self._capturers, one.batch, node) for one, node in zip(answers, trainers.nodes, strict=False)
        ]
        scores = []
        for rank, (answer, call) in enumerate(zip(answers, calls, strict=True)):
            self._capturers.result(call)
            ids = answer.batch.input_ids
            capture = call.take_stored()
            scores.append(trainers.send(rank, Trainer.score, ids, answer.prompt_length, answer.sampled, capture))
        return trainers.results(scores)
