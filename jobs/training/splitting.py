"""Keep the conversations that a drafter is measured on out of its training data."""

from contextlib import suppress
from pathlib import Path

from jobs.config.schema import DataSettings, Settings
from jobs.inputs.prompts import Prompt, PromptReader
from jobs.inputs.sources import data_sources, is_demo, outputs_but_answers
from jobs.reporting.console import counted, say
from pipeline.data.prepared import Prepared
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.recognising import recognise
from pipeline.data.sampling.split import Measured, Split, hold_out_conversations, leave_out
from pipeline.errors import require

ALL_MEASURED = (
    "The prompts of eval.path are all the conversations of data.path, and what is measured is not trained on. "
    "Give other prompts, or unset eval.path to have a few held out."
)


def prompts_to_hold_out(settings: Settings) -> int:
    """Return how many to hold out: none if eval.path gives prompts, or for the demo, which has a file of them."""
    return settings.eval.prompts if not is_demo(settings.data) and not settings.eval.path else 0


def split_data(settings: Settings, prepared: list[Prepared], measured: list[Measured]) -> Split:
    """Leave the measured prompts' conversations out of training, or hold some out if none are given."""
    if not measured:
        return hold_out_conversations(prepared, prompts_to_hold_out(settings))
    split = leave_out(prepared, measured)
    left_out = sum(map(len, prepared)) - sum(map(len, split.used))
    require(any(map(len, split.used)), ALL_MEASURED)
    if left_out:
        say(f"Left out of training: {counted(left_out, 'sample')} of conversations that eval.path measures.")
    return split


def require_unmeasured(data: DataSettings, folder: Path, reader: PromptReader, sets: dict[str, list[Prompt]]) -> None:
    """Refuse prompts whose answers `split_data` would all leave out. Read only up to the first that it would keep."""
    measured = reader.as_measured(sets)
    if not measured:
        return
    prompts = {tuple(one.input_ids) for one in measured}
    labels = {label for one in measured for label in one.labels}
    is_any_usable = False
    for source in data_sources(data, "prompts.jsonl", outputs_but_answers(folder)):
        for record in source.records(data.columns):
            with suppress(SkipRecord):
                prompt = reader.prompt(recognise(record, data.columns, need_response=False), record.where)
                (own,) = reader.as_measured({source.name: [prompt]})
                if tuple(own.input_ids) not in prompts and not (own.labels and labels.issuperset(own.labels)):
                    return
                is_any_usable = True
    require(not is_any_usable, ALL_MEASURED)
