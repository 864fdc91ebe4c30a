"""The record of a run that has none: one that began before there were records, or has lost its own.

The checkpoint holds the run's drafter, recipe and fingerprints. The data is tokenised again, or found in the cache.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from jobs.config.keeping import deciding_values, refuse_changes
from jobs.config.loading import Invocation
from jobs.config.saving import read_saved, saved_file
from jobs.config.schema import DECIDING, DataSettings, Settings
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, is_among, values_of
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import data_sources, is_demo, prepare_sources, prepared_cache
from jobs.migrations.checkpoints import has_fingerprint
from jobs.migrations.splits import hold_out_first_prompts, hold_out_records
from jobs.reporting.console import warn
from jobs.resolving.job import steps_for
from jobs.training.beginning import DATA, HELD_OUT_SAMPLES, TARGET, files_digest, head_tokens, training_sources
from jobs.training.prompts import given_sets, prompt_sources
from jobs.training.record import RunRecord, TrainingData, tokens_fingerprint
from jobs.training.splitting import prompts_to_hold_out, split_data
from pipeline.data.chat.template import today
from pipeline.data.prepared import MASK_RULES, Prepared, open_prepared
from pipeline.data.reading.sources import Source, in_natural_order
from pipeline.data.sampling.split import Split
from pipeline.errors import UserError, require
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState

FIRST_RELEASE = {"train.rate_schedule": "cosine", "train.head_coverage": None}  # before these were settings
FIRST_DEMO_LIMIT = 180
EARLIER_MAX_LENGTH = 2048
FIRST_TO_JOIN = 3  # of the rules for data
DERIVED = ("drafter", "schedule", "train.steps")  # a checkpoint holds what these came to
MOST_COMBINATIONS = 100_000  # of the cache's folders, that are tried for a mixture


def rebuilt_record(invocation: Invocation, target: TargetSpec, state: RunState) -> RunRecord:
    settings = invocation.settings
    folder = invocation.folder
    stored = {**FIRST_RELEASE, **state.identity}
    if not has_fingerprint(target, stored[TARGET]):
        refuse_changes(folder, stored, {TARGET: target.fingerprint[:16]})
    state = replace(state, date=state.date or today())
    settings, prepared, sources = _find_data(
        with_values(settings, _stored_settings(settings, state)), target, folder, state
    )
    data = TrainingData(
        prepared, _split(settings, target, prepared, state), sources, by_reply=state.data_rules >= FIRST_TO_JOIN
    )
    found = {DATA: data.fingerprint, HELD_OUT_SAMPLES: data.held_out_samples}
    if data.fingerprint == stored[DATA]:
        refuse_changes(folder, stored, found)
        steps = steps_for(settings, data.size(state.config))
        if steps != stored["train.steps"]:
            if "train.epochs" in invocation.written.typed:
                refuse_changes(folder, stored, {"train.steps": steps})
            settings = with_values(settings, {"train.steps": stored["train.steps"]})
    else:
        state = replace(state, mask_rules=MASK_RULES)
    stored |= {**found, TARGET: target.fingerprint[:16]}
    beginning = replace(state, step=0, skipped_steps=0, skipped_in_a_row=0, identity=stored)
    return RunRecord(beginning, deciding_values(settings), None, head_tokens(settings, target, data), data)


def sources_of_run(settings: Settings, state: RunState) -> list[Source]:
    """Find the data as the run did. The first release read all of a folder, whatever its files were called."""
    if state.data_rules > 1:
        return training_sources(settings)
    sources = data_sources(settings.data, "answers.jsonl", lambda file: False)
    return [replace(source, files=in_natural_order([*source.files, *source.left_out])) for source in sources]


def prepared_for_run(data: DataSettings, target: TargetSpec, sources: list[Source], state: RunState) -> list[Prepared]:
    """Tokenise the data as the run did. It is not refused, even if today's rules skip more of its records."""
    joined = state.data_rules >= FIRST_TO_JOIN
    return prepare_sources(replace(data, max_skipped=1), target, sources, str(state.date), joined)


def _split(settings: Settings, target: TargetSpec, prepared: list[Prepared], state: RunState) -> Split:
    if state.data_rules < FIRST_TO_JOIN:
        hold_out = hold_out_records if state.data_rules == 1 else hold_out_first_prompts
        return hold_out(prepared, prompts_to_hold_out(settings))
    reader = PromptReader(settings.data, settings.decode, target, settings.seed, state.config.proposals, state.date)
    sets = given_sets(settings, prompt_sources(settings), reader)
    return split_data(settings, prepared, reader.as_measured(sets))


def _stored_settings(settings: Settings, state: RunState) -> Values:
    """Return the settings that the checkpoint holds. Those of the drafter that are unset may stay so."""
    stored = {**FIRST_RELEASE, **state.identity}
    stages: Values = {name: {} for name in stored["schedule"]}
    # A run on one cosine did not store its stages' rates, which have no part in it.
    rates = {key: value for key, value in flatten(values_of(settings)) if key.endswith((".rate", ".cooldown"))}
    drafter = {**state.drafter, "kind": state.drafter_kind, "layers": len(state.drafter["layer_types"])}
    return {
        "train.quick_start": False,  # which no release had
        "schedule.stages": stages,
        **{key: value for key, value in rates.items() if key.split(".")[2] in stages},
        **{key: value for key, value in stored.items() if is_among(key, DECIDING) and not is_among(key, DERIVED)},
        **{key: value for key, value in stored.items() if key.startswith("schedule.")},
        "drafter": {name: drafter[name] for name in settings.drafter.given() if name in drafter},
    }


def _find_data(
    settings: Settings, target: TargetSpec, folder: Path, state: RunState
) -> tuple[Settings, list[Prepared], str]:
    """Return the settings that give the run's tokens, those tokens, and the digest of their files."""
    wanted = state.identity[DATA]
    cached = _in_cache(settings.data, wanted)
    first = None
    for data in _data_settings(settings, folder, state):
        tried = replace(settings, data=data)
        try:
            sources = sources_of_run(tried, state)
        except UserError:
            if cached is None:
                raise
            return settings, cached, ""
        prepared = prepared_for_run(data, target, sources, state)
        if tokens_fingerprint(prepared) == wanted:
            return tried, prepared, files_digest(sources)
        first = first or (prepared, files_digest(sources))
    assert first is not None
    if state.mask_rules == MASK_RULES:
        refuse_changes(folder, state.identity, {DATA: tokens_fingerprint(first[0])})
    require(
        cached or settings.train.accept_changed_data,
        f"{folder} began with an earlier blockdraft, and data.path now gives other tokens or masks than it trained on. "
        "If the data or its settings have changed, change them back. If not, this version has corrected how the "
        "data is read: set train.accept_changed_data=true to go on with the new tokens.",
    )
    which = "its own, from the cache" if cached else "the new ones, and keeps its length"
    warn(f"data.path now gives other tokens or masks than this run began on. It goes on with {which}.")
    return settings, cached or first[0], first[1]


def _data_settings(settings: Settings, folder: Path, state: RunState) -> Iterator[DataSettings]:
    """Yield today's data settings, and then those that a recipe may have had when the run began."""
    yield settings.data
    if file := saved_file(folder, "train"):
        saved = {f"data.{name}": value for name, value in read_saved(file).get("data", {}).items()}
        with suppress(UserError):
            yield with_values(settings, {key: value for key, value in saved.items() if key in DECIDING}).data
    else:
        limit = FIRST_DEMO_LIMIT if is_demo(settings.data) else settings.data.limit
        yield replace(settings.data, max_length=EARLIER_MAX_LENGTH)
        yield replace(settings.data, max_length=EARLIER_MAX_LENGTH, limit=limit)


def _in_cache(data: DataSettings, fingerprint: str) -> list[Prepared] | None:
    folders = []
    for summary in sorted(prepared_cache(data).glob("*/summary.json")):
        with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
            folders.append(Prepared(summary.parent))
    for chosen in islice(
        product(folders, repeat=len(data.path) if isinstance(data.path, list) else 1), MOST_COMBINATIONS
    ):
        if tokens_fingerprint(list(chosen)) == fingerprint and all(map(_is_whole, chosen)):
            return list(chosen)
    return None


def _is_whole(prepared: Prepared) -> bool:
    with suppress(OSError, ValueError, LookupError):
        return bool(open_prepared(prepared.folder))
    return False
