"""`blockdraft regenerate`: have the target write the replies, which are what the drafter has to predict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actors.answering import answer_all
from jobs.cluster.layout import check_layout, check_target, open_layout
from jobs.config.saving import save_config
from jobs.config.schema import DecodeSettings, Settings
from jobs.folders.outputs import ANSWERS, JOURNAL, has_begun
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.sources import data_sources, outputs_but_answers, warn_of_test_sets
from jobs.inputs.target import open_target
from jobs.launch.cli import main
from jobs.reporting.console import Bar, say, warn
from pipeline.data.chat.answering import Question, content_key
from pipeline.data.journal import Journal, header_of
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import Tally
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.files import digest
from pipeline.target.spec import TargetSpec

TARGET = "target.path"
TOKENIZER = "the tokenizer or data.template_options"


def run(
    settings: Settings, folder: Path, drafter: DrafterConfig | None = None, is_final: bool = False
) -> dict[str, Any]:
    """`drafter` is to train on the answers. `is_final` says that it has begun, so that there must be no new ones."""
    check_layout(settings.cluster, settings.target)
    given = settings
    settings = replace(given, decode=_own_decode_settings(given, folder))
    sources = data_sources(settings.data, "prompts.jsonl", outputs_but_answers(folder))
    warn_of_test_sets(sources)
    target = open_target(settings.target)
    check_target(settings.target, target)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    keys = [question.key for question in _questions(reader, sources, report=True)]
    identity = _identity(target, reader, settings.decode, settings.seed, folder)
    journal = Journal(folder / JOURNAL, identity, reader.chat.date)
    count = sum(key not in journal for key in keys)
    require(
        not is_final or count <= journal.damaged_lines,
        f"{folder} holds a drafter that began on other prompts. Give those again, or choose another output_dir.",
    )
    save_config(given, folder, "regenerate")
    if count and journal.damaged_lines:
        warn(f"{journal.path} has {journal.damaged_lines} damaged line(s). Their records are answered again.")
    if count < len(keys):
        say(f"Resuming: {len(keys) - count} of {len(keys)} records are answered already.")
    if count:
        left = (question for question in _questions(reader, sources) if question.key not in journal)
        _answer(settings, target, reader, left, count, journal, drafter)

    result = folder / ANSWERS
    truncated = journal.write_out(keys, result)
    say(f"{len(keys)} records are in {result}")
    if truncated:
        say(
            f"{truncated} of them are marked as truncated: an answer reached {settings.decode.max_new_tokens} tokens "
            "(raise regenerate.max_new_tokens), or the conversation could not go on, as after a tool call."
        )
    return {"records": len(keys), "truncated": truncated, "data": str(result)}


def _own_decode_settings(settings: Settings, folder: Path) -> DecodeSettings:
    own = settings.regenerate
    decode = replace(settings.decode, batch_size=own.batch_size or settings.decode.batch_size)
    if own.max_new_tokens is None or header_of(folder / JOURNAL).get("format") == 1:  # that began with decode's limit
        return decode
    return replace(decode, max_new_tokens=own.max_new_tokens)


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


def _fingerprints(target: TargetSpec, reader: PromptReader, folder: Path) -> dict[str, str]:
    """Return them as the folder's journal has them. One without commits began before named templates were fetched."""
    found = {TARGET: target.fingerprint, TOKENIZER: reader.chat.fingerprint()}
    header = header_of(folder / JOURNAL)
    match header.get("identity"):
        case dict(stored) if has_begun(folder) and "commits" not in header:
            if target.has_fingerprint(str(stored.get(TARGET))):
                found[TARGET] = stored[TARGET]
            if stored.get(TOKENIZER) == reader.chat.fingerprint(named_templates=False):
                found[TOKENIZER] = stored[TOKENIZER]
    return found


def _identity(
    target: TargetSpec, reader: PromptReader, decode: DecodeSettings, seed: int, folder: Path
) -> dict[str, Any]:
    return {
        **_fingerprints(target, reader, folder),
        "the grammar": digest(asdict(reader.grammar)) if reader.grammar else None,
        "seed": seed,
        **{f"decode.{name}": getattr(decode, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")},
    }


def _answer(
    settings: Settings,
    target: TargetSpec,
    reader: PromptReader,
    left: Iterator[Question],
    count: int,
    journal: Journal,
    drafter: DrafterConfig | None,
) -> None:
    options = decode_options(settings.decode)
    engines = settings.regenerate.engines
    cluster = replace(settings.cluster, capturers=engines or settings.cluster.capturers)
    with (
        open_layout(
            cluster, settings.target, journal.path.parent, every_gpu=engines is None, drafter=drafter
        ) as layout,
        layout.target_pool(target, options.batch_size, template_options=reader.chat.options, date=journal.date) as pool,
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
