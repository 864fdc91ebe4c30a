"""The record of a run that has none: one that began before there were records, or has lost its own.

The checkpoint holds the run's drafter, recipe and fingerprints. The data is tokenised again, or found in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np

from jobs.config.keeping import deciding_values, refuse_changes
from jobs.config.loading import Invocation
from jobs.config.saving import read_saved, saved_file
from jobs.config.schema import DECIDING, DataSettings, Settings
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, is_among, values_of
from jobs.inputs.sources import data_sources, prepare_sources, prepared_cache
from jobs.migrations.checkpoints import has_fingerprint
from jobs.reporting.console import warn
from jobs.resolving.job import steps_for
from jobs.training.beginning import (
    DATA,
    HELD_OUT_SAMPLES,
    TARGET,
    files_digest,
    head_tokens,
    prompts_to_hold_out,
    training_sources,
)
from jobs.training.record import RunRecord, TrainingData, tokens_fingerprint
from pipeline.data.chat.template import today
from pipeline.data.prepared import MASK_RULES, Prepared, open_prepared
from pipeline.data.reading.sources import Source, in_natural_order
from pipeline.data.sampling.sampler import shuffled
from pipeline.data.sampling.split import HELD_OUT_SHARE, Split, hold_out_prompts, record_prompt
from pipeline.errors import UserError
from pipeline.hub import TEMPLATES
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState

FIRST_RELEASE = {"train.rate_schedule": "cosine", "train.head_coverage": None}  # before these were settings
FIRST_DEMO_LIMIT = 180
DERIVED = ("drafter", "schedule", "train.steps")  # a checkpoint holds what these came to
MOST_COMBINATIONS = 100_000  # of the cache's folders, that are tried for a mixture
CORRECTED = (
    "This run began with an earlier blockdraft, and its data now gives other tokens or masks, as it does where this "
    "version corrects them. The run goes on with the {} ones and keeps its length. "
    "If you changed data.path or its files, stop now, change them back, and delete .record in its folder."
)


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
    hold_out = _hold_out_records if state.data_rules == 1 else hold_out_prompts
    data = TrainingData(prepared, hold_out(prepared, prompts_to_hold_out(settings)), sources)
    found = {DATA: data.fingerprint, HELD_OUT_SAMPLES: sum(map(len, prepared)) - data.size.samples}
    if data.fingerprint == stored[DATA]:
        refuse_changes(folder, stored, found)
        if steps_for(settings, data.size) != stored["train.steps"]:
            if "train.epochs" in invocation.written.typed:
                refuse_changes(folder, stored, {"train.steps": steps_for(settings, data.size)})
            settings = with_values(settings, {"train.steps": stored["train.steps"]})
    else:
        state = replace(state, mask_rules=MASK_RULES)
    stored |= {**found, TARGET: target.fingerprint[:16]}
    beginning = replace(state, step=0, skipped_steps=0, skipped_in_a_row=0, identity=stored)
    return RunRecord(beginning, deciding_values(settings), None, head_tokens(settings, target, data), data)


def sources_of_run(settings: Settings, state: RunState) -> list[Source]:
    """The first release read all of a folder, whatever its files were called."""
    if state.data_rules > 1:
        return training_sources(settings)
    sources = data_sources(settings.data, "answers.jsonl", lambda file: False)
    return [replace(source, files=in_natural_order([*source.files, *source.left_out])) for source in sources]


def _stored_settings(settings: Settings, state: RunState) -> Values:
    """Return the settings that the checkpoint holds. Those of the drafter that are unset may stay so."""
    stored = {**FIRST_RELEASE, **state.identity}
    stages: Values = {name: {} for name in stored["schedule"]}
    # A run on one cosine did not store its stages' rates, which have no part in it.
    rates = {key: value for key, value in flatten(values_of(settings)) if key.endswith((".rate", ".cooldown"))}
    drafter = {**state.drafter, "kind": state.drafter_kind, "layers": len(state.drafter["layer_types"])}
    return {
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
        # What a run has begun on is not refused, though more of its records may be known to be unusable by now.
        prepared = prepare_sources(replace(data, max_skipped=1), target, sources, str(state.date))
        if tokens_fingerprint(prepared) == wanted:
            return tried, prepared, files_digest(sources)
        first = first or (prepared, files_digest(sources))
    assert first is not None
    lacked_templates = state.commits is None and target.files.commit and target.files.matching(TEMPLATES)
    if state.mask_rules == MASK_RULES and not lacked_templates:
        refuse_changes(folder, state.identity, {DATA: tokens_fingerprint(first[0])})
    warn(CORRECTED.format("corrected" if cached is None else "cached, earlier"))
    return settings, cached or first[0], first[1]


def _data_settings(settings: Settings, folder: Path, state: RunState) -> Iterator[DataSettings]:
    """Yield today's, and then those that a recipe may have had when the run began."""
    yield settings.data
    if file := saved_file(folder, "train"):
        saved = {f"data.{name}": value for name, value in read_saved(file).get("data", {}).items()}
        with suppress(UserError):
            yield with_values(settings, {key: value for key, value in saved.items() if key in DECIDING}).data
    elif settings.data.path is None:
        yield replace(settings.data, limit=FIRST_DEMO_LIMIT)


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


def _hold_out_records(sources: Sequence[Prepared], count: int) -> Split:
    """The first release held a file's records out by their number, so that a repeat may stay behind."""
    used = []
    prompts = []
    for source in sources:
        kept = source.tally.kept
        held = shuffled(kept, 0)[: min(math.ceil(count / len(sources)), int(kept * HELD_OUT_SHARE))]
        used.append(np.flatnonzero(~np.isin(source.records, held)))
        prompts += [record_prompt(source, record).tolist() for record in held]
    return Split(used, prompts)
