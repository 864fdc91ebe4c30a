"""What `export` starts from: a checkpoint, or a drafter's folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from jobs.config.saving import read_saved, saved_file
from jobs.config.schema import Settings, TargetSettings
from jobs.folders.paths import existing_path
from jobs.inputs.target import is_gone, target_of_drafter
from jobs.migrations.checkpoints import checkpoints_in, has_fingerprint, upgrade_checkpoint
from jobs.reporting.console import warn
from pipeline.drafters.backbone import Drafter
from pipeline.errors import UserError, require
from pipeline.serving.folder import drafter_folder, drafter_with, read_drafter, stored_dtype
from pipeline.serving.pair import Pair
from pipeline.target.spec import read_target
from pipeline.training.checkpoint import STATE, Checkpoint, DamagedCheckpoint, RunState, open_checkpoint


@dataclass(frozen=True)
class Original:
    drafter: Drafter
    pair: Pair
    dtype: str
    run: Path  # where its run's folder would be


def open_original(settings: Settings, folder: Path) -> Original:
    require(
        settings.checkpoint is None or settings.draft is None, "checkpoint and draft are both set. Keep one of them."
    )
    if settings.draft is not None:
        return _from_folder(existing_path(settings.draft), settings, folder)
    if settings.checkpoint is None:
        raise UserError(
            "export needs a checkpoint or a drafter. Set checkpoint to a run's output_dir or a folder in its "
            "checkpoints/, or draft to a drafter's folder."
        )
    found = _find(Path(existing_path(settings.checkpoint)).expanduser())
    state = _with_present_target(found.state, settings.target)
    drafter = drafter_with(state.config, found.weights())
    return Original(drafter, Pair.of_run(state), state.dtype, run=found.folder.resolve().parent.parent)


def _from_folder(name: str, settings: Settings, destination: Path) -> Original:
    stored = drafter_folder(name, "draft")
    require(stored != destination, f"draft is {stored}, which export would write over. Choose another output_dir.")
    target = target_of_drafter(settings.target, stored)
    drafter = read_drafter(name, target, proposals=settings.drafter.proposals)
    ways = settings.target.tensor_parallel
    run_settings = saved_file(stored.parent, "train")
    if ways == 1 and run_settings is not None:  # the target may not load on fewer GPUs than its run gave it
        ways = read_saved(run_settings).get("target", {}).get("tensor_parallel", 1)
    pair = Pair.of_target(drafter.config, target, drafter.draft_vocabulary, ways)
    return Original(drafter, pair, stored_dtype(stored), run=stored.parent)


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


def _with_present_target(state: RunState, chosen: TargetSettings) -> RunState:
    """Let the launch commands name the target where it is now."""
    given = chosen.path or state.target_path
    if given == state.target_path and chosen.revision is None:
        if is_gone(state.target_path):
            warn(
                f"The target is no longer in {state.target_path}, which the launch commands name. "
                "Export again with target.path set to its new place."
            )
        return state
    target = read_target(given, chosen.trust_remote_code, chosen.revision)
    require(
        has_fingerprint(target, state.identity["target.path"]),
        f"target.path is {given}, whose weights or config differ from those of {state.target_path}, which the drafter "
        "was trained for. Give that target's present place, or leave target.path out.",
    )
    return replace(state, target_path=target.path, target_commit=target.files.commit)
