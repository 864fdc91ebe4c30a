"""How much data a plan is for. Without a tokenizer, tokens are judged by the length of the text."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jobs.config.schema import DataSettings
from jobs.inputs.sources import data_sources, outputs_but_answers, refuse_test_sets
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation, Tokens, recognise
from pipeline.data.reading.records import Record
from pipeline.errors import require

SAMPLED_RECORDS = 1000
CHARACTERS_A_TOKEN = 4
TEMPLATE_TOKENS = 30
ASSUMED_PROMPTS = 200_000
ASSUMED_PROMPT_TOKENS = 200


@dataclass(frozen=True)
class Workload:
    samples: int
    prompt_tokens: float  # in each
    is_counted: bool


def assumed_workload(data: DataSettings) -> Workload:
    return Workload(data.limit or ASSUMED_PROMPTS, ASSUMED_PROMPT_TOKENS, is_counted=False)


def count_workload(data: DataSettings, folder: Path) -> Workload:
    count = 0
    lengths = []
    sources = data_sources(data, "prompts.jsonl", outputs_but_answers(folder))
    refuse_test_sets(sources)
    for source in sources:
        records = source.records(data.columns)
        first = [_prompt_tokens(record, data) for record in islice(records, SAMPLED_RECORDS)]
        lengths += [length for length in first if length is not None]
        count += len(first) + sum(1 for _ in records)
    require(lengths, "data.path holds no record with a prompt. Run blockdraft prepare on it to see why.")
    return Workload(count, sum(lengths) / len(lengths), is_counted=True)


def _prompt_tokens(record: Record, data: DataSettings) -> float | None:
    try:
        example = recognise(record, data.columns, need_response=False)
    except SkipRecord:
        return None
    if isinstance(example, Conversation):
        asked = [message.get("content") or "" for message in example.messages if message["role"] != "assistant"]
        return TEMPLATE_TOKENS + sum(len(str(text)) for text in asked) / CHARACTERS_A_TOKEN
    if isinstance(example, Tokens):
        return len(example.input_ids)
    return len(example.text) / CHARACTERS_A_TOKEN
