"""`blockdraft export`: turn a checkpoint into a folder that an engine serves."""

from pathlib import Path

from jobs.cli import main
from jobs.console import say, warn
from jobs.outputs import existing_path, output_dir
from jobs.settings import Settings
from pipeline.checkpoint import STATE, Checkpoint, Checkpoints, DamagedCheckpoint, open_checkpoint
from pipeline.drafters.folder import is_our_export
from pipeline.errors import UserError, require
from pipeline.export import export, serve_commands


def _find(path: Path) -> Checkpoint:
    """`path` is a checkpoint, or a run's folder or its checkpoints/, where the latest is meant."""
    if (path / STATE).exists():
        try:
            return open_checkpoint(path)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} Export another.") from error
    found = Checkpoints(path / "checkpoints" if (path / "checkpoints").is_dir() else path).latest(warn)
    if found is None:
        raise UserError(
            f"checkpoint: there is none in {path}. Give a run's output_dir, or a folder in its checkpoints/."
        )
    return found


def show_serving(checkpoint: Checkpoint, folder: Path) -> None:
    state = checkpoint.state
    say(f"The drafter is in {folder}")
    for engine, command in serve_commands(state, folder).items():
        say(f"Serve it with {engine}:\n  {command}")


def run(settings: Settings) -> None:
    if settings.checkpoint is None:
        raise UserError(
            "export needs a checkpoint. Set checkpoint to a run's output_dir, or a folder in its checkpoints/."
        )
    checkpoint = _find(Path(existing_path(settings.checkpoint)).expanduser())
    folder = output_dir(settings.output_dir, "export")
    require(
        is_our_export(folder)
        or not any((folder / name).exists() for name in ("config.json", "model.safetensors", "README.md")),
        f"{folder} holds a model or a README that the export would overwrite. Choose an empty output_dir.",
    )
    export(checkpoint, folder)
    show_serving(checkpoint, folder)


if __name__ == "__main__":
    main("export")
