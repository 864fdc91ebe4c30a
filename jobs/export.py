"""`blockdraft export`: turn a checkpoint into a folder that an engine serves."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs.config.saving import save_config
from jobs.config.schema import Settings
from jobs.folders.paths import existing_path
from jobs.inputs.target import is_gone
from jobs.launch.cli import main
from jobs.reporting.closing import show_serving
from jobs.reporting.console import warn
from pipeline.errors import UserError, require
from pipeline.serving.commands import serve_commands
from pipeline.serving.export import export
from pipeline.target.fingerprint import target_fingerprint
from pipeline.target.spec import read_target
from pipeline.training.checkpoint import STATE, Checkpoint, Checkpoints, DamagedCheckpoint, RunState, open_checkpoint


def run(settings: Settings, folder: Path) -> dict[str, Any]:
    if settings.checkpoint is None:
        raise UserError(
            "export needs a checkpoint. Set checkpoint to a run's output_dir, or a folder in its checkpoints/."
        )
    found = _find(Path(existing_path(settings.checkpoint)).expanduser())
    state = _with_present_target(found.state, settings.target.path, settings.target.trust_remote_code)
    save_config(settings, folder, "export")
    card = export(Checkpoint(found.folder, state), folder)
    show_serving(state, card)
    return {
        "step": state.step,
        "drafter": state.drafter_kind,
        "target": state.target_path,
        "commands": serve_commands(state, folder),
    }


def _find(path: Path) -> Checkpoint:
    """Open a checkpoint, or the latest one in a run's folder or its checkpoints/."""
    if (path / STATE).exists():
        try:
            return open_checkpoint(path)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} Export another.") from error
    root = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    found = Checkpoints(root).latest(warn)
    if found is None:
        raise UserError(
            f"checkpoint: there is none in {path}. Give a run's output_dir, or a folder in its checkpoints/."
        )
    return found


def _with_present_target(state: RunState, given: str | None, trust_remote_code: bool) -> RunState:
    """Let the launch commands name the target where it is now."""
    if given is None or given == state.target_path:
        if is_gone(state.target_path):
            warn(
                f"The target is no longer in {state.target_path}, which the launch commands name. "
                "Export again with target.path set to its new place."
            )
        return state
    target = read_target(given, trust_remote_code)
    require(
        target_fingerprint(target).startswith(state.identity["target.path"]),
        f"target.path is {given}, whose weights or config differ from those of {state.target_path}, which the drafter "
        "was trained for. Give that target's present place, or leave target.path out.",
    )
    return replace(state, target_path=target.path)


if __name__ == "__main__":
    main("export")
