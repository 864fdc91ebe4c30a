"""From settings to the target, the data sources and the prompts that every command starts with."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path

from jobs.console import console, say, warn
from jobs.outputs import existing_path, lasting_path
from jobs.settings import DecodeSettings, Settings
from pipeline.data.answering import without_replies
from pipeline.data.chat import ChatFormat
from pipeline.data.messages import SkipRow
from pipeline.data.prepared import Prepared, prepare
from pipeline.data.rows import Example, recognise
from pipeline.data.sources import PRESETS, Source, find_source
from pipeline.data.tally import Tally
from pipeline.data.tokenise import TokenRules
from pipeline.decoding.grammar import GrammarCompiler
from pipeline.decoding.requests import DecodeOptions, Grammar, Request, seed_for
from pipeline.decoding.sampling import Sampling
from pipeline.errors import UserError, require
from pipeline.files import cache_home
from pipeline.target.spec import TargetSpec, read_target
from pipeline.target.vocabulary import locate_vocabulary

CORPUS = Path(str(files("conf") / "corpus"))
SPARE_POSITIONS = 8  # SGLang keeps this many between the longest sequence and the target's limit


def open_target(settings: Settings) -> TargetSpec:
    chosen = settings.target
    require(
        chosen.engine == "sglang" or (chosen.tensor_parallel == 1 and not chosen.options),
        "target.tensor_parallel and target.options are for SGLang. Set target.engine=sglang, or leave them out.",
    )
    target = read_target(chosen.path, chosen.trust_remote_code)
    locate_vocabulary(target)
    return target


def open_sources(
    settings: Settings, paths: str | list[str] | None, demo_file: str, key: str = "data.path"
) -> list[Source]:
    data = settings.data
    try:
        "".encode(data.encoding)
    except LookupError:
        raise UserError(f"data.encoding is '{data.encoding}'. Give one that Python knows, such as cp1252.") from None
    if paths is None:
        say(f"No {key} is set, so the demo's model-written {demo_file} is used.")
    paths = paths if isinstance(paths, list) else [paths or str(CORPUS / demo_file)]
    if key != "data.path":
        return [find_source(existing_path(path), key, encoding=data.encoding) for path in paths]
    return [find_source(existing_path(path), key, data.config, data.split, data.limit, data.encoding) for path in paths]


def warn_of_test_sets(sources: list[Source]) -> None:
    for name in PRESETS.keys() & {source.name for source in sources if source.hub}:
        warn(f"data.path={name} is the evaluation set {PRESETS[name]}. To train, give the Hub id and its own split.")


def prepare_sources(settings: Settings, target: TargetSpec, sources: list[Source]) -> list[Prepared]:
    data = settings.data
    warn_of_test_sets(sources)
    limit = min(data.max_length, target.max_position_embeddings - SPARE_POSITIONS)
    rules = TokenRules(limit, data.columns, data.template_options)
    cache = lasting_path(data.cache_dir) if data.cache_dir else cache_home() / "prepared"
    workers, results = data.workers or min(16, len(os.sched_getaffinity(0))), []
    for source in sources:
        with console.status("Tokenising"):
            prepared = prepare(source, target, rules, cache, workers)
        tally, summary = prepared.tally, prepared.summary
        tally.check(source.name, data.max_skipped)
        say(
            f"{source.name}: {tally.kept:,} rows kept, {tally.skipped:,} skipped, {summary['truncated']:,} truncated "
            f"at {limit:,} tokens; {summary['supervised_tokens']:,} of {summary['tokens']:,} tokens supervised."
        )
        for line in tally.lines():
            say(f"  {line}")
        results.append(prepared)
    return results


def decode_options(decode: DecodeSettings) -> DecodeOptions:
    sampling = Sampling(decode.temperature, decode.top_k, decode.top_p)
    return DecodeOptions(
        decode.max_new_tokens, sampling, decode.batch_size, decode.confidence_threshold, decode.mask_drafter
    )


def _run_grammar(decode: DecodeSettings) -> Grammar | None:
    def text(key: str, path: str) -> str:
        require(
            Path(path).expanduser().is_file(), f"decode.{key}: there is no file {path}. Give the file that holds it."
        )
        return Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace")

    given = [
        *([Grammar("json_schema", text("json_schema", decode.json_schema))] if decode.json_schema else []),
        *([Grammar("ebnf", text("ebnf", decode.ebnf))] if decode.ebnf else []),
        *([Grammar("regex", decode.regex)] if decode.regex else []),
    ]
    require(len(given) < 2, "More than one of decode.json_schema, decode.regex and decode.ebnf is set. Keep one.")
    return given[0] if given else None


@dataclass(frozen=True)
class Prompt:
    where: str
    example: Example
    input_ids: list[int]
    grammar: Grammar | None


class PromptReader:
    """Reads rows as prompts, and refuses what could not be decoded before any engine starts."""

    def __init__(self, settings: Settings, target: TargetSpec, proposals: int = 0) -> None:
        self.chat, self._settings, self._target = ChatFormat(target, settings.data.template_options), settings, target
        self.max_prompt = target.max_position_embeddings - settings.decode.max_new_tokens - proposals - SPARE_POSITIONS
        require(
            self.max_prompt > 0,
            f"decode.max_new_tokens={settings.decode.max_new_tokens} leaves no room for a prompt in the target's "
            f"{target.max_position_embeddings} positions. Lower it.",
        )
        self._compiler: GrammarCompiler | None = None
        self.grammar = _run_grammar(settings.decode)
        self._check(self.grammar, "decode")

    def prompts(self, source: Source, tally: Tally, every_turn: bool = False) -> Iterator[Prompt]:
        for record in source.records(self._settings.data.columns):
            try:
                example = recognise(record, self._settings.data.columns, need_response=False)
                example = without_replies(example) if every_turn else example
                input_ids = self.chat.prompt(example)
                if len(input_ids) > self.max_prompt:
                    raise SkipRow(f"has a prompt of more than the {self.max_prompt} tokens that leave room to answer")
            except SkipRow as reason:
                tally.skip(record.where, str(reason))
                continue
            self._check(example.grammar, record.where)
            tally.kept += 1
            yield Prompt(record.where, example, input_ids, example.grammar or self.grammar)

    def request_sets(self, sources: list[Source], limit: int | None = None) -> dict[str, list[Request]]:
        sets: dict[str, list[Request]] = {}
        for source in sources:
            tally = Tally()
            prompts = list(islice(self.prompts(source, tally), limit))
            self.account(source, tally)
            name = source.name if source.name not in sets else f"{source.name}-{len(sets) + 1}"
            sets[name] = [
                self.request(prompt.input_ids, index, prompt.grammar, prompt.where)
                for index, prompt in enumerate(prompts)
            ]
        return sets

    def request(self, input_ids: list[int], index: int, grammar: Grammar | None = None, where: str = "") -> Request:
        return Request(input_ids, seed_for(self._settings.seed, index, input_ids), grammar or self.grammar, where)

    def account(self, source: Source, tally: Tally) -> None:
        tally.check(source.name, self._settings.data.max_skipped)
        for line in tally.lines():
            warn(f"{source.name}: {line}")

    def _check(self, grammar: Grammar | None, where: str) -> None:
        if grammar is not None:
            self._compiler = self._compiler or GrammarCompiler(self._target)
            try:
                self._compiler.matcher(grammar)
            except UserError as error:
                raise UserError(f"{where}: {error}") from error
