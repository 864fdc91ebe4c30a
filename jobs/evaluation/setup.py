"""What a measurement is of: the drafter, those that it is compared with, and the prompts."""

from dataclasses import dataclass
from pathlib import Path

import torch

from actors.engines.protocol import Draft
from actors.engines.registry import ENGINES
from jobs.config.schema import LOOKUP, DecodeSettings, Settings
from jobs.inputs.prompts import decode_options
from pipeline.decoding.requests import Request
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import UserError, require
from pipeline.files import digest
from pipeline.hub import ModelFiles
from pipeline.serving.folder import drafter_folder, find_drafter, is_our_export, read_drafter, write_drafter
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class Candidate:
    """A drafter that has been read and checked."""

    draft: Draft
    pair: Pair

    def copy_in(self, copies: Path, target: TargetSpec) -> Path:
        """A printed command may be serving the copy, so no later job may put another drafter in its place."""
        draft = self.draft
        source = [draft.path, draft.commit] if draft.commit else str(Path(draft.path).resolve())
        return copies / digest([source, draft.proposals, target.fingerprint])[:12]

    def served_folder(self, copies: Path, target: TargetSpec, dtype: str) -> str:
        """Return a folder in our form, as engines misread other trainers' without a word. It is a copy if need be.

        That includes a drafter from the Hub, as the server's node need not share this one's cache.
        """
        draft = self.draft
        if draft.commit is None and is_our_export(folder := drafter_folder(draft.path, "draft")):
            return str(folder.absolute())
        drafter = read_drafter(draft.path, target, proposals=draft.proposals, commit=draft.commit)
        copy = self.copy_in(copies, target)
        write_drafter(copy, drafter, getattr(torch, dtype))
        return str(copy)


@dataclass(frozen=True)
class MeasurementSetup:
    settings: Settings
    target: TargetSpec
    ours: Candidate
    others: dict[str, Candidate]  # by their names in eval.against
    sets: dict[str, list[Request]]
    is_trained_on: list[bool] | None  # for each prompt, set after set. None where the training data is not at hand.
    weights_sha256: str | None = None  # of a run's own export


def open_candidate(
    files: ModelFiles, key: str, settings: Settings, target: TargetSpec, proposals: int | None = None
) -> Candidate:
    drafter = read_drafter(files.name, target, key, proposals, files.commit)
    pair = Pair.of_target(drafter.config, target, drafter.draft_vocabulary, settings.target.tensor_parallel)
    return Candidate(Draft(files.name, proposals, files.commit), pair)


def open_others(settings: Settings, target: TargetSpec) -> dict[str, Candidate]:
    """Read the drafters of `eval.against`, and refuse one that could not be measured."""
    chosen = settings.target
    engine = ENGINES[chosen.engine]
    others = {}
    for name in settings.eval.against:
        if name != LOOKUP:
            other = open_candidate(find_drafter(name, "eval.against"), "eval.against", settings, target)
            config = other.pair.config
            engine.check_target(target, config)
            reason = engine.refusal(other.pair)
            if reason := reason or engine.uneven_split(target, config, chosen.tensor_parallel, chosen.options):
                raise UserError(f"eval.against: {engine.title} cannot serve {name}. {reason} Take it out of the list.")
            others[name] = other
    return others


def most_proposals(ours: int, others: dict[str, Candidate]) -> int:
    """An answer has to leave positions free for the longest block."""
    return max([ours, *(other.pair.config.proposals for other in others.values())])


def check_decode_settings(decode: DecodeSettings, engine: str, pair: Pair) -> None:
    reason = ENGINES[engine].refusal(pair)
    require(not reason, f"{engine} cannot measure this drafter. {reason} Set target.engine=transformers.")
    require(
        not (ENGINES[engine].is_server and decode.needs_own_decoder),
        f"{engine} has no decode.confidence_threshold or decode.mask_drafter. Set target.engine=transformers.",
    )
    require(
        ENGINES[engine].server or not (ENGINES[engine].is_server and decode.timed_loads),
        f"blockdraft cannot time {engine}'s server. Set decode.timed_prompts=0, and leave decode.concurrency unset.",
    )
    check_confidence_head(decode, pair.config)


def check_confidence_head(decode: DecodeSettings, config: DrafterConfig) -> None:
    require(
        not decode.confidence_threshold or config.predicts_confidence,
        f"decode.confidence_threshold is set, but this {config.kind} drafter has no confidence head. Leave it at 0.",
    )


def longest_request(sets: dict[str, list[Request]], decode: DecodeSettings) -> int:
    """Return the most tokens that a prompt can have with its answer."""
    options = decode_options(decode)
    return max((len(one.input_ids) + one.longest_answer(options) for own in sets.values() for one in own), default=1)
