"""From settings to the data's sources, and to their tokenised samples."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from jobs.config.schema import DEMO_CORPUS, DataSettings
from jobs.config.values import CONF
from jobs.folders.outputs import ANSWERS
from jobs.folders.ownership import writer_of
from jobs.folders.paths import lasting_path, real_path
from jobs.inputs.target import SPARE_POSITIONS
from jobs.reporting.console import console, counted, say
from pipeline.data.prepared import Prepared, prepare
from pipeline.data.reading.sources import Source, find_source, with_batches_joined
from pipeline.data.reading.tally import Tally
from pipeline.data.tokenise import Tokeniser, TokenRules
from pipeline.errors import UserError
from pipeline.files import cache_home
from pipeline.target.spec import TargetSpec

CORPUS = CONF / "corpus"
MOST_WORKERS = 16
IsOutput = Callable[[Path], bool]


def outputs_but_answers(own_folder: Path | None = None) -> IsOutput:
    """Tell our outputs in a folder of data. Answers count as data, except for the job that writes them."""

    def is_output(file: Path) -> bool:
        writer = writer_of(real_path(file))
        if writer is None:
            return False
        folder, command = writer
        return (command, file.name) != ("regenerate", ANSWERS) or folder == own_folder

    return is_output


def is_demo(data: DataSettings) -> bool:
    return data.path in (None, DEMO_CORPUS)


def data_sources(data: DataSettings, demo_file: str, is_output: IsOutput) -> list[Source]:
    paths = data.path
    if paths is None or is_demo(data):
        say(f"The data is the demo's model-written {demo_file}. Set data.path for your own.")
        paths = str(CORPUS / demo_file)
    sources = [
        find_source(
            path,
            "data.path",
            config=data.config,
            split=data.split,
            limit=data.limit,
            encoding=data.encoding,
            is_output=is_output,
            revision=data.revision,
        )
        for path in _listed(paths)
    ]
    return _announced(with_batches_joined(sources))


def eval_sources(paths: str | list[str], encoding: str) -> list[Source]:
    is_output = outputs_but_answers()
    sources = [find_source(path, "eval.path", encoding=encoding, is_output=is_output) for path in _listed(paths)]
    return _announced(sources)


def refuse_test_sets(sources: list[Source]) -> None:
    for source in sources:
        if source.preset is not None:
            raise UserError(
                f"data.path={source.name} is the evaluation set {source.preset.path}, and a drafter that trains on it "
                "cannot be measured on it. Give it as eval.path, and a training split as data.path=ID:CONFIG:SPLIT."
            )


def skipped_by_reason(tallies: Iterable[Tally]) -> dict[str, int]:
    return dict(sum((Counter(tally.counts) for tally in tallies), Counter()))


def longest_sample(data: DataSettings, target: TargetSpec) -> int:
    return min(data.max_length, target.max_position_embeddings - SPARE_POSITIONS)


def prepared_cache(data: DataSettings) -> Path:
    return lasting_path(data.cache_dir) if data.cache_dir else cache_home() / "prepared"


def prepare_sources(
    data: DataSettings, target: TargetSpec, sources: list[Source], date: str, joined: bool = True
) -> list[Prepared]:
    longest = longest_sample(data, target)
    rules = TokenRules(longest, data.columns, data.template_options, data.last_turn_only, date, joined)
    workers = data.workers or min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    with console.status("Tokenising"), Tokeniser(target, rules, workers) as tokeniser:
        results = prepare(sources, tokeniser, prepared_cache(data))
    for source, prepared in zip(sources, results, strict=True):
        tally = prepared.tally
        summary = prepared.summary
        tally.check(source.name, data.max_skipped)
        say(
            f"{source.name}: {tally.kept:,} records kept, {tally.skipped:,} skipped, "
            f"{summary['truncated']:,} truncated at {longest:,} tokens; "
            f"{summary['supervised_tokens']:,} of {summary['tokens']:,} tokens supervised."
        )
        for line in tally.lines():
            say(f"  {line}")
        if summary["repeated_replies"]:
            say(f"  {summary['repeated_replies']:,} of its replies recur in other records, and each is trained once.")
        if summary["reasoning_left_out"]:
            say(
                f"  The reasoning of {counted(summary['reasoning_left_out'], 'record')} is left out, as the target's "
                "prompt leaves no place for it. If you serve with reasoning, switch it on in data.template_options."
            )
    return results


def _listed(paths: str | list[str]) -> list[str]:
    return paths if isinstance(paths, list) else [paths]


def _announced(sources: list[Source]) -> list[Source]:
    for source in sources:
        if source.left_out:
            say(
                f"{source.name} holds several splits. The job reads it from {source.files[0].name} on, and "
                f"leaves out {counted(len(source.left_out), 'file')}, such as {source.left_out[0].name}. "
                "See data.split."
            )
    return sources
