"""What `export` starts from: a checkpoint, or a drafter's folder."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from jobs.config.schema import Settings, TargetSettings
from jobs.exporting.writing import served_with
from jobs.inputs.gguf import exports_gguf
from jobs.inputs.origin import origin_of, run_id, saved_values
from jobs.inputs.target import is_gone, is_retargeted, kept_merge, revision_for, target_of_drafter
from jobs.migrations.cards import is_users_card
from jobs.migrations.checkpoints import checkpoints_in, upgrade_checkpoint
from jobs.reporting.card import CARD, UNCHECKED, text_of
from jobs.reporting.console import warn
from pipeline.drafters.backbone import Drafter
from pipeline.errors import UserError, require
from pipeline.serving.folder import drafter_with, find_drafter, is_our_export, read_drafter, stored_dtype
from pipeline.serving.origin import Origin
from pipeline.serving.pair import Pair
from pipeline.target.adapter import is_adapter
from pipeline.target.spec import TargetSpec, find_target, read_target
from pipeline.training.checkpoint import STATE, Checkpoint, DamagedCheckpoint, followed, open_checkpoint


@dataclass(frozen=True)
class Original:
    drafter: Drafter
    pair: Pair
    dtype: str
    target: TargetSpec | None  # a checkpoint can be exported without it
    run: Path | None  # its run's folder, if it lies in that
    card: Path | None = None  # if the user has edited it


def open_original(settings: Settings, folder: Path) -> Original:
    require(
        settings.checkpoint is None or settings.draft is None, "checkpoint and draft are both set. Keep one of them."
    )
    if settings.draft is not None:
        return _from_folder(settings.draft, settings, folder)
    if settings.checkpoint is None:
        raise UserError(
            "export needs a checkpoint or a drafter. Set checkpoint to a run's output_dir or a folder in its "
            "checkpoints/, or draft to a drafter's folder."
        )
    found = _find(followed(Path(settings.checkpoint).expanduser()))
    state = found.state
    pair = Pair.of_run(state)
    run = _run_of(pair.origin, found.folder.resolve().parent.parent)
    is_needed = settings.export.draft_vocabulary is not None or exports_gguf(settings)
    target = _target_of_run(pair.origin, settings.target, run, is_needed)
    if target is not None:
        require(
            not is_retargeted(pair.origin, target),
            f"The target is {target.source.name}, whose weights or config differ from those that the drafter was "
            "trained for. Put that target back, or give its present place as target.path, with any target.revision.",
        )
        pair = served_with(pair, target, folder)
    return Original(drafter_with(state.config, found.weights()), pair, state.dtype, target, run)


def _from_folder(name: str, settings: Settings, destination: Path) -> Original:
    files = find_drafter(name, "draft")
    stored = files.fetch([])
    require(stored != destination, f"draft is {stored}, which export would write over. Choose another output_dir.")
    origin = origin_of(files)
    target = target_of_drafter(settings.target, origin, stored)
    drafter = read_drafter(name, target, proposals=settings.drafter.proposals)
    run = _run_of(origin, stored.parent)
    if origin.run is None and not origin.recipe:
        origin = replace(origin, run=_digest_of(drafter))
    ways = settings.target.tensor_parallel
    if ways == 1:  # the target may not load on fewer GPUs than its run gave it
        ways = saved_values(run, "target").get("tensor_parallel", 1)
    pair = Pair.of_target(drafter.config, target, drafter.draft_vocabulary, ways)
    card = files.fetch(files.matching(CARD)) / CARD
    is_unchecked = UNCHECKED in text_of(card)
    pair = replace(pair, origin=origin, is_retargeted=is_retargeted(origin, target), is_unchecked=is_unchecked)
    edited = card if files.commit is None and is_our_export(stored) and is_users_card(card) else None
    return Original(drafter, served_with(pair, target, destination), stored_dtype(stored), target, run, edited)


def _run_of(origin: Origin, folder: Path) -> Path | None:
    return folder if origin.run and run_id(folder) == origin.run else None


def _digest_of(drafter: Drafter) -> str:
    found = hashlib.sha256()
    for tensor in drafter.state_dict().values():
        found.update(tensor.numpy().data)
    return found.hexdigest()[:12]


def _find(path: Path) -> Checkpoint:
    """Open a checkpoint, or the latest one in a run's folder or its checkpoints/."""
    if (path / STATE).exists():
        try:
            return open_checkpoint(path, upgrade_checkpoint)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} Export another.") from error
    root = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    found = checkpoints_in(root).latest(warn)
    if found is None:
        raise UserError(
            f"checkpoint: there is none in {path}. Give a run's output_dir, or a folder in its checkpoints/."
        )
    return found


def _target_of_run(origin: Origin, chosen: TargetSettings, run: Path | None, is_needed: bool) -> TargetSpec | None:
    """Read the target where it is now, unless it cannot have changed or is out of reach."""
    path = chosen.path or str(origin.target)
    revision = revision_for(chosen, origin)
    is_its_own = (path, revision) == (origin.target, origin.target_revision)
    if is_its_own and run and (target := kept_merge(chosen, origin, run / "draft")):
        return target
    if is_its_own and not is_needed:
        try:
            require(not is_gone(path), f"It is no longer in {path}.")
            if not is_adapter(find_target(path, revision)):  # which no command can serve without its merge
                return None if revision else read_target(path, chosen.trust_remote_code)
        except UserError as error:
            warn(
                f"The launch commands name a target that cannot be read. {error} "
                "If it has moved, export again with target.path set to its new place."
            )
            return None
    return read_target(path, chosen.trust_remote_code, revision)
