"""`blockdraft regenerate`: have the target write the replies, which are what the drafter has to predict."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from jobs.cli import main
from jobs.console import Bar, say
from jobs.inputs import PromptReader, decode_options, open_sources, open_target, warn_of_test_sets
from jobs.layout import open_layout
from jobs.outputs import output_dir, owned
from jobs.settings import Settings
from pipeline.data.answering import Question
from pipeline.data.journal import Journal
from pipeline.data.sources import Source
from pipeline.data.tally import Tally
from pipeline.errors import require
from pipeline.files import digest
from pipeline.target.fingerprint import target_fingerprint
from pipeline.target.spec import TargetSpec


def _questions(reader: PromptReader, sources: list[Source], report: bool = False) -> Iterator[Question]:
    repeats: Counter[str] = Counter()
    for source in sources:
        tally = Tally()
        for prompt in reader.prompts(source, tally, every_turn=True):
            content = digest(asdict(prompt.example))[:24]
            repeats[content] += 1
            yield Question(f"{content}-{repeats[content]}", prompt.example, prompt.grammar)
        if report:
            reader.account(source, tally)


def _identity(settings: Settings, target: TargetSpec, reader: PromptReader) -> dict[str, Any]:
    decode = settings.decode
    return {
        "target.path": target_fingerprint(target),
        "the tokenizer or data.template_options": reader.chat.fingerprint(),
        "the grammar": reader.grammar and digest(asdict(reader.grammar)),
        "seed": settings.seed,
        **{f"decode.{name}": getattr(decode, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")},
    }


def _answer(
    settings: Settings, target: TargetSpec, reader: PromptReader, left: Iterator[Question], count: int, journal: Journal
) -> None:
    options, asked = decode_options(settings.decode), deque[list[Question]]()
    size = min(2 * options.batch_size, -(-count // settings.cluster.capturers))

    def calls() -> Iterator[tuple[Any, ...]]:
        while chunk := list(islice(left, size)):
            asked.append(chunk)
            yield chunk, options, settings.seed, reader.max_prompt

    with open_layout(settings, journal.path.parent) as layout, layout.target_pool(target) as pool, Bar(count) as bar:
        done = 0
        for rows in pool.map("answer", calls()):
            journal.add({question.key: row for question, row in zip(asked.popleft(), rows, strict=True)})
            done += len(rows)
            bar.update(done, "conversations answered")


def run(settings: Settings) -> None:
    sources, folder = (
        open_sources(settings, settings.data.path, "prompts.jsonl"),
        output_dir(settings.output_dir, "regenerate"),
    )
    result, notes = folder / "data.jsonl", folder / ".journal.jsonl"
    require(
        not any(result in source.files for source in sources) and (notes.exists() or not result.exists()),
        f"{result} would be overwritten, and is the input or was not written by regenerate. Choose another output_dir.",
    )
    warn_of_test_sets(sources)
    target = open_target(settings)
    reader = PromptReader(settings, target)
    keys = [question.key for question in _questions(reader, sources, report=True)]
    with owned(folder):
        journal = Journal(notes, _identity(settings, target, reader))
        count = sum(key not in journal for key in keys)
        if count < len(keys):
            say(f"Resuming: {len(keys) - count} of {len(keys)} rows are answered already.")
        if count:
            left = (question for question in _questions(reader, sources) if question.key not in journal)
            _answer(settings, target, reader, left, count, journal)
        truncated = journal.write_out(keys, result)
    say(f"{len(keys)} rows are in {result}")
    if truncated:
        say(f"{truncated} of them are marked as truncated. Raise decode.max_new_tokens for whole answers.")


if __name__ == "__main__":
    main("regenerate")
