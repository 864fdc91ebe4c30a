"""`blockdraft regenerate`: have the target write the replies, which are what the drafter has to predict."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actors.answering import answer_all
from actors.engines.registry import ENGINES
from jobs.cluster.places import Places, gpus_at_hand, reserve_places
from jobs.config.keeping import KeptSettings, as_begun, deciding_values
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.folders.outputs import ANSWERS, JOURNAL, has_begun
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.sources import data_sources, outputs_but_answers, warn_of_test_sets
from jobs.inputs.target import open_target
from jobs.launch.cli import main
from jobs.migrations.journals import upgrade_journal
from jobs.reporting.console import Bar, counted, say, warn
from jobs.resolving.layout import resolve_layout
from pipeline.data.chat.answering import Question, content_key
from pipeline.data.journal import TARGET, TOKENIZER, Journal, header_of
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import Tally
from pipeline.errors import require
from pipeline.files import digest
from pipeline.target.spec import TargetSpec

SAMPLING = ("seed", "decode.max_new_tokens", "decode.temperature", "decode.top_k", "decode.top_p")


def run(invocation: Invocation) -> dict[str, Any]:
    with gpus_at_hand(invocation.settings) as gpus:
        return answer_prompts(invocation, gpus)


def answer_prompts(
    invocation: Invocation, gpus: int, will_train: bool = False, is_final: bool = False
) -> dict[str, Any]:
    """`is_final` says that a drafter has begun to train on the answers, so that there must be no new ones."""
    folder = invocation.folder
    settings = _own_settings(invocation)
    layout = resolve_layout(settings, gpus)
    sources = data_sources(settings.data, "prompts.jsonl", outputs_but_answers(folder))
    warn_of_test_sets(sources)
    target = open_target(settings.target)
    ENGINES[settings.target.engine].check_target(target, None)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    keys = [question.key for question in _questions(reader, sources, report=True)]
    upgrade_journal(folder / JOURNAL, target, reader.chat)
    journal = Journal(folder / JOURNAL, _identity(settings, target, reader), reader.chat.date)
    count = sum(key not in journal for key in keys)
    result = folder / ANSWERS
    require(
        not is_final or (count <= journal.damaged_lines and _lines_in(result) <= len(keys)),
        f"{folder} holds a drafter that began on other prompts. Give those again, or choose another output_dir.",
    )
    save_config(settings, folder, "regenerate")
    if count and journal.damaged_lines:
        warn(f"{journal.path} has {counted(journal.damaged_lines, 'damaged line')}. Their records are answered again.")
    if count < len(keys):
        say(f"Resuming: {len(keys) - count} of {len(keys)} records are answered already.")
    if count:
        every_gpu = settings.regenerate.engines is None
        with reserve_places(layout, settings, folder, every_gpu=every_gpu, will_train=will_train) as places:
            left = (question for question in _questions(reader, sources) if question.key not in journal)
            _answer(settings, places, target, reader, left, count, journal)

    truncated = journal.write_out(keys, result)
    say(f"{len(keys)} records are in {result}")
    if truncated:
        say(
            f"{truncated} of them are marked as truncated: an answer reached {settings.decode.max_new_tokens} tokens "
            "(raise regenerate.max_new_tokens), or the conversation could not go on, as after a tool call."
        )
    return {"records": len(keys), "truncated": truncated, "data": str(result)}


def _lines_in(file: Path) -> int:
    with suppress(FileNotFoundError), file.open("rb") as lines:
        return sum(1 for _ in lines)
    return 0


def _own_settings(invocation: Invocation) -> Settings:
    """Put `regenerate`'s keys in the place of those that they shadow, and keep the sampling of earlier answers."""
    own = invocation.settings.regenerate
    shadowing = {
        "decode.max_new_tokens": own.max_new_tokens,
        "decode.batch_size": own.batch_size,
        "cluster.capturers": own.engines,
        "cluster.share_gpu": False,  # as there is no trainer
    }
    settings = with_values(invocation.settings, {key: value for key, value in shadowing.items() if value is not None})
    stored = header_of(invocation.folder / JOURNAL).get("identity")
    if not has_begun(invocation.folder) or not isinstance(stored, dict):
        return settings
    typed = {key.replace("regenerate.", "decode.") for key in invocation.written.typed}
    kept = KeptSettings({key: stored[key] for key in SAMPLING if key in stored and key not in typed})
    settings, warnings = as_begun(replace(invocation, settings=settings), kept)
    for warning in warnings:
        warn(warning)
    return settings


def _questions(reader: PromptReader, sources: list[Source], report: bool = False) -> Iterator[Question]:
    repeats: Counter[str] = Counter()
    for source in sources:
        tally = Tally()
        for prompt in reader.prompts(source, tally, every_turn=True):
            content = content_key(prompt.example)
            repeats[content] += 1
            yield Question(f"{content}-{repeats[content]}", prompt.example, prompt.grammar)
        if report:
            reader.account(source, tally)


def _identity(settings: Settings, target: TargetSpec, reader: PromptReader) -> dict[str, Any]:
    return {
        TARGET: target.fingerprint,
        TOKENIZER: reader.chat.fingerprint(),
        "the grammar": digest(asdict(reader.grammar)) if reader.grammar else None,
        **deciding_values(settings, SAMPLING),
    }


def _answer(
    settings: Settings,
    places: Places,
    target: TargetSpec,
    reader: PromptReader,
    left: Iterator[Question],
    count: int,
    journal: Journal,
) -> None:
    options = decode_options(settings.decode)
    with (
        places.target_pool(target, options.batch_size, template_options=reader.chat.options, date=journal.date) as pool,
        Bar(count) as bar,
    ):
        done = 0
        for records in answer_all(pool, left, count, options, settings.seed, reader.max_prompt):
            journal.add(records)
            done += len(records)
            bar.update(done, "conversations answered")
    require(done == count, "The data changed while it was being answered. Run the same command again.")


if __name__ == "__main__":
    main("regenerate")
