"""The prompts that a run's drafter is measured on."""

import math
from dataclasses import dataclass

from jobs.config.schema import Settings
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import CORPUS, eval_sources
from jobs.reporting.console import warn
from jobs.training.record import TrainingData
from pipeline.data.reading.sources import Source
from pipeline.data.sampling.split import count_trained_on, record_prompt
from pipeline.decoding.requests import Request

HELD_OUT = "held_out"
TRAINING_PROMPTS = "training_prompts"


@dataclass(frozen=True)
class Prompts:
    """What the drafter is measured on."""

    sets: dict[str, list[Request]]
    trained_on: int  # how many of them are in the training data too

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
    """Return none where the prompts are held out of the data."""
    path = settings.eval.path or (None if settings.data.path else str(CORPUS / "held-out.jsonl"))
    return eval_sources(path, settings.data.encoding) if path else []


def given_prompts(sets: dict[str, list[Request]], data: TrainingData) -> Prompts:
    prompts = [request.input_ids for requests in sets.values() for request in requests]
    trained_on = count_trained_on(prompts, data.prepared, data.split.used)
    if trained_on:
        warn(
            f"eval.path shares {trained_on} of its {len(prompts)} prompts with the training data, "
            "so its scores will flatter the drafter. Take them out of one or the other."
        )
    return Prompts(sets, trained_on)


def own_prompts(count: int, reader: PromptReader, data: TrainingData) -> Prompts:
    if count == 0:
        return Prompts({}, trained_on=0)
    held_out = data.split.prompts
    prompts = list(held_out)
    if not held_out:
        warn("The data has too few prompts to hold any out, so the drafter is measured on prompts that it trains on.")
        for source in data.prepared:
            records = range(min(math.ceil(count / len(data.prepared)), source.tally.kept))
            prompts += [record_prompt(source, record).tolist() for record in records]
    trained_on = count_trained_on(prompts, data.prepared, data.split.used)
    if held_out and trained_on:
        warn(f"{trained_on} of the {len(prompts)} prompts that this run holds out recur in its training data.")
    requests = [reader.request(prompt[: reader.max_prompt], index) for index, prompt in enumerate(prompts)]
    return Prompts({HELD_OUT if held_out else TRAINING_PROMPTS: requests}, trained_on)
