"""The actor that scores checkpoints by real decoding, on a GPU of its own. It shares nothing with the trainers."""

from functools import cached_property

from actors.runtime.hardware import Hardware
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.estimate import Answer, expected_accepted_counts
from pipeline.decoding.own_answers import own_answers
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.statistics import Score, acceptance
from pipeline.drafters.config import DrafterConfig
from pipeline.serving.folder import drafter_with
from pipeline.target.model import TargetModel
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import Checkpoint


class Evaluator:
    def __init__(
        self,
        hardware: Hardware,
        target: TargetSpec,
        drafter: DrafterConfig,
        requests: list[Request],
        options: DecodeOptions,
    ) -> None:
        self._where = hardware.claim()
        self._pulse = hardware.pulse
        self._target = target
        self._drafter = drafter
        self._requests = requests
        self._options = options

    @cached_property
    def _model(self) -> TargetModel:
        with self._pulse.loading():
            return TargetModel(self._target, *self._where)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model, self._pulse.beat)

    @cached_property
    def _answers(self) -> dict[str, list[Answer]]:
        drafter = self._drafter
        return own_answers(self._model, self._decoder, drafter.taps, self._requests, self._options, drafter.reach)

    def load(self) -> None:
        """Do all that does not depend on the drafter, so that a target that cannot be scored is known at the start."""
        self._answers  # noqa: B018

    def score(self, checkpoint: Checkpoint) -> Score:
        drafter = drafter_with(checkpoint.state.config, checkpoint.weights()).to(*self._where)
        expected = {}
        for name, answers in self._answers.items():
            counts = [expected_accepted_counts(drafter, self._model.vocabulary, answer).tolist() for answer in answers]
            expected[name] = acceptance(counts).accept_length
        generations = self._decoder.decode(self._requests, self._options, drafter)
        decoded = acceptance([one.accepted_counts for one in generations])
        return Score(checkpoint.state.step, expected["greedy"], expected["sampled"], decoded.accept_length)

    def close(self) -> None:
        """Do nothing: the model goes with the process."""
