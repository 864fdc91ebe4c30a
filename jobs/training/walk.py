"""Held-out scores with no GPU set aside: the trainers walk the target's own answers, from captured states."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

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
from pipeline.files import digest, object_in, write_json
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class _Answer:
    batch: MicroBatch
    prompt_length: int
    sampled: bool


def held_out_answers(
    capturers: Pool[TargetWorker], target: TargetSpec, requests: list[Request], options: DecodeOptions, file: Path
) -> dict[bool, list[list[int]]]:
    """Return the target's greedy and sampled answers, without any grammar. A run writes them once, and keeps them.

    Call this before the workers capture. An engine that captures runs few requests at once, without CUDA graphs.
    """
    plain = [replace(request, grammar=None) for request in requests]
    asked = [target.fingerprint, [(request.input_ids, request.seed) for request in plain], options.max_new_tokens]
    stored = object_in(file.read_bytes()) if file.is_file() else {}
    answers: Any = stored.get("answers")
    if stored.get("checksum") != digest([asked, answers]):
        size = max(options.batch_size, math.ceil(len(plain) / len(capturers)))
        shares = [plain[start : start + size] for start in range(0, len(plain), size)]
        kinds = [replace(options, sampling=Sampling(temperature)) for temperature in (0.0, 1.0)]
        calls = [[capturers.submit(TargetWorker.generate, share, kind, None) for share in shares] for kind in kinds]
        answers = [[one.output_ids for call in own for one in capturers.result(call)[0]] for own in calls]
        write_json(file, {"checksum": digest([asked, answers]), "answers": answers})
    return dict(zip((False, True), answers, strict=True))


class Walk:
    def __init__(
        self,
        capturers: Pool[TargetWorker],
        requests: list[Request],
        answers: dict[bool, list[list[int]]],
        is_greedy: bool,
    ) -> None:
        """`answers` holds the greedy ones under False, and those at temperature 1 under True."""
        self._capturers = capturers
        self._is_greedy = is_greedy
        self._answers = []
        for sampled, own in answers.items():
            for request, output_ids in zip(requests, own, strict=True):
                ids = np.array(request.input_ids + output_ids)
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
