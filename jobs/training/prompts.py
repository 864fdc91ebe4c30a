"""The prompts that a run's drafter is measured on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from jobs.config.schema import Settings
from jobs.inputs.prompts import Prompt, PromptReader
from jobs.inputs.sources import CORPUS, eval_sources, is_demo
from jobs.reporting.console import warn
from jobs.training.record import TrainingData
from pipeline.data.prepared import Prepared
from pipeline.data.reading.sources import Source
from pipeline.data.sampling.split import Measured, prompts_in
from pipeline.decoding.requests import Request

HELD_OUT = "held_out"
TRAINING_PROMPTS = "training_prompts"


@dataclass(frozen=True)
class Prompts:
    """What the drafter is measured on."""

    sets: dict[str, list[Request]]
    is_trained_on: list[bool]  # for each, whether it is in the training data too

    @property
    def trained_on(self) -> int:
        return sum(self.is_trained_on)

    @property
    def requests(self) -> list[Request]:
        return [request for requests in self.sets.values() for request in requests]

    @property
    def section(self) -> str:
        """The name that their scores go by."""
        return TRAINING_PROMPTS if self.trained_on == len(self.requests) else HELD_OUT

    @property
    def description(self) -> str:
        if self.section == TRAINING_PROMPTS:
            return "training prompts"
        return f"prompts of which {self.trained_on} are trained on" if self.trained_on else "held-out prompts"


def prompt_sources(settings: Settings) -> list[Source]:
    """Return the sources of the prompts to measure on, or none if those are held out of the data."""
    path = settings.eval.path or (str(CORPUS / "held-out.jsonl") if is_demo(settings.data) else None)
    return eval_sources(path, settings.data.encoding) if path else []


def given_sets(settings: Settings, sources: list[Source], reader: PromptReader) -> dict[str, list[Prompt]]:
    return reader.prompt_sets(sources, settings.eval.prompts, is_data=False) if settings.eval.prompts else {}


def given_prompts(sets: dict[str, list[Prompt]], reader: PromptReader, data: TrainingData) -> Prompts:
    """Make requests of eval.path's prompts. Some may be in the training data, if they were given after the start."""
    return Prompts(reader.request_sets(sets), data.are_trained_on(reader.as_measured(sets)))


def own_prompts(count: int, reader: PromptReader, data: TrainingData) -> Prompts:
    if count == 0:
        return Prompts({}, [])
    prompts = held_out = list(filter(reader.fits, data.split.prompts))
    if not held_out:
        warn("The data has too few conversations to hold any out, so the drafter is measured on those it trains on.")
        in_turn = chain.from_iterable(zip_longest(*map(_first_prompts, data.prepared)))
        prompts = list(islice((prompt for prompt in in_turn if prompt and reader.fits(prompt)), count))
    requests = [reader.request(prompt, index) for index, prompt in enumerate(prompts)]
    sets = {HELD_OUT if held_out else TRAINING_PROMPTS: requests} if requests else {}
    return Prompts(sets, data.are_trained_on(list(map(Measured, prompts))))


def _first_prompts(source: Prepared) -> Iterator[list[int]]:
    return (prompts_in(*source[number])[0].tolist() for number in range(len(source)))
