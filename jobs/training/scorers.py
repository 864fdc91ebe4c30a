"""The two ways to score a run's weights on held-out prompts: on the trainers, or on an evaluator."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from actors.evaluator import Evaluator
from actors.runtime.pool import Call, Pool
from actors.stream import submit_capture
from actors.target_worker import TargetWorker
from actors.trainer import Trainer
from actors.trainer_group import TrainerGroup
from pipeline.blocks import Ints
from pipeline.decoding.estimate import answer_crop
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sampling import Sampling
from pipeline.decoding.statistics import Score, acceptance
from pipeline.errors import UserError, require
from pipeline.files import digest, object_in, write_json
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import Checkpoint


class Scorer(Protocol):
    """A scorer takes the weights just before they are saved, or just after. It raises a UserError if it fails."""

    def before_save(self, step: int, trainers: TrainerGroup) -> Score | None:
        return None

    def after_save(self, checkpoint: Checkpoint) -> None:
        return None

    def collect(self, wait: bool) -> Score | None:
        """Return the score that `after_save` began, once it is ready."""
        return None

    def steps_in_use(self) -> list[int]:
        """Return the steps whose checkpoints must not be pruned yet."""
        return []


class EvaluatorScorer(Scorer):
    """An actor with a GPU of its own decodes with one checkpoint at a time, while training goes on."""

    def __init__(self, pool: Pool[Evaluator]) -> None:
        self._pool = pool
        self._scoring: tuple[int, Call[Score]] | None = None
        try:
            pool.result(pool.submit(Evaluator.load))
        except UserError as error:
            raise UserError(f"Checkpoints cannot be scored. {error} Or set eval.every=0 to train unscored.") from error

    def after_save(self, checkpoint: Checkpoint) -> None:
        self._scoring = checkpoint.state.step, self._pool.submit(Evaluator.score, checkpoint)

    def collect(self, wait: bool) -> Score | None:
        if self._scoring is None:
            return None
        _, call = self._scoring
        self._pool.wait(seconds=0)
        if not (wait or call.done):
            return None
        score = self._pool.result(call)
        self._scoring = None
        return score

    def steps_in_use(self) -> list[int]:
        return [self._scoring[0]] if self._scoring else []


@dataclass(frozen=True)
class _Answer:
    ids: Ints  # with the prompt's
    prompt_length: int
    sampled: bool


def _own_answers(
    capturers: Pool[TargetWorker], target: TargetSpec, requests: list[Request], options: DecodeOptions, file: Path
) -> list[_Answer]:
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
    return [
        _Answer(np.array(request.input_ids + output_ids), len(request.input_ids), sampled)
        for sampled, own in zip((False, True), answers, strict=True)
        for request, output_ids in zip(requests, own, strict=True)
    ]


class TrainerScorer(Scorer):
    """The trainers estimate the accepted length from captured states of the target's answers, with no decoding."""

    def __init__(
        self,
        capturers: Pool[TargetWorker],
        target: TargetSpec,
        requests: list[Request],
        options: DecodeOptions,
        file: Path,
    ) -> None:
        self._capturers = capturers
        self._is_greedy = options.sampling.greedy
        self._answers = _own_answers(capturers, target, requests, options, file)

    def before_save(self, step: int, trainers: TrainerGroup) -> Score:
        counts: dict[bool, list[list[float]]] = {False: [], True: []}
        for start in range(0, len(self._answers), len(trainers)):
            answers = self._answers[start : start + len(trainers)]
            for answer, result in zip(answers, self._accepted_counts(answers, trainers), strict=True):
                require(isinstance(result, list), f"A trainer could not score an answer ({result}).")
                require(np.isfinite(result).all(), "The target's states on an answer are not finite.")
                counts[answer.sampled].append(cast(list[float], result))
        greedy, sampled = (acceptance(counts[kind]).accept_length for kind in (False, True))
        return Score(step, greedy, sampled, accept_length=greedy if self._is_greedy else sampled)

    def _accepted_counts(self, answers: list[_Answer], trainers: TrainerGroup) -> list[list[float] | str]:
        """Give one answer to each rank."""
        reach = trainers.setup.initialisation.config.reach
        crops = [answer_crop(one.ids, one.prompt_length, reach) for one in answers]
        calls = [
            submit_capture(self._capturers, [crop], node) for crop, node in zip(crops, trainers.nodes, strict=False)
        ]
        scores = []
        for rank, (answer, crop, call) in enumerate(zip(answers, crops, calls, strict=True)):
            self._capturers.result(call)
            capture = call.take_stored()
            scores.append(trainers.send(rank, Trainer.score, crop, answer.prompt_length, answer.sampled, capture))
        return trainers.results(scores)
