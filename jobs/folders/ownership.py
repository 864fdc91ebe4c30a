"""A command replaces only what that same command wrote, and never an input.

`.blockdraft.json` says which commands have written in a folder, with the digests of the files that each left.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path

from jobs.folders.outputs import OUTPUTS, UPLOADS
from jobs.folders.paths import local_path
from jobs.migrations.folders import NOT_YET_WRITTEN, is_written_by
from pipeline.errors import UserError, first_line, require
from pipeline.files import file_digest, object_in, write_json

OWNERS = ".blockdraft.json"
LOCK = ".lock"
FORMAT_VERSION = 1
Digests = dict[str, str | None]  # by file. None while a job may be writing it, and so after a kill.
_held: set[Path] = set()  # by this process, where the phases of a build run inside its own hold


@contextmanager
def owned(folder: Path, command: str, inputs: dict[str, list[str]]) -> Iterator[None]:
    """Hold the folder for one job, or refuse it. `inputs` are the paths that the job reads, by setting."""
    is_new = not folder.exists()
    with nullcontext() if folder in _held else _locked(folder):
        try:
            check_free(folder, command, inputs)
            with _noted(folder, command):
                yield
        finally:
            if is_new and {file.name for file in folder.glob("*")} - {UPLOADS} == {LOCK}:  # a mistake, before any work
                shutil.rmtree(folder / UPLOADS, ignore_errors=True)
                (folder / LOCK).unlink()
                folder.rmdir()


def check_free(folder: Path, command: str, inputs: dict[str, list[str]]) -> None:
    """Refuse a folder in which the command would write over an input, or over what it did not write."""
    paths = {key: [local_path(name) for name in names] for key, names in inputs.items()}
    _check_inputs(folder, command, paths)
    _check_outputs(folder, command, paths.get("checkpoint", []))


def writer_of(file: Path) -> tuple[Path, str] | None:
    """Return the folder and the command whose output this file is, if it is one's."""
    for folder in file.parents[:4]:
        name = file.relative_to(folder)
        for command, outputs in OUTPUTS.items():
            is_beside = name.parts[0] in {"wandb", "logs"} & set(outputs.shared) or fnmatch(str(name), "config*.yaml")
            is_candidate = outputs.covers(name) or is_beside
            if is_candidate and _has_written(folder, command):
                return folder, command
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Take a lock that dies with its process, so that a killed job never blocks the next one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("ab")
    except OSError as error:
        raise UserError(f"output_dir {folder} cannot be written to ({first_line(error)}). Choose another.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is running in {folder}. Stop it, or choose another output_dir.") from None
        except OSError:
            pass  # some network file systems have no locks
        _held.add(folder)
        try:
            yield
        finally:
            _held.remove(folder)


def _check_inputs(folder: Path, command: str, inputs: dict[str, list[Path]]) -> None:
    outputs = OUTPUTS[command]
    for key, paths in inputs.items():
        for given in paths:
            is_a_run = key == "train.init_from" and (given / "draft").is_dir() and not (given / "config.json").exists()
            path = given / "draft" if is_a_run else given
            if path != folder and path.is_relative_to(folder):
                name = path.relative_to(folder)
                holds_outputs = any(Path(written).parent == name for written in outputs.replaced)
                require(
                    not (outputs.covers(name) or (holds_outputs and key in ("train.init_from", "target.path"))),
                    f"{key} is {path}, which {command} would write over. Choose another output_dir.",
                )


def _check_outputs(folder: Path, command: str, checkpoints: list[Path]) -> None:
    outputs = OUTPUTS[command]
    cure = "Choose another output_dir, or move it away."
    for name in outputs.shared:
        path = folder / name
        require(path.is_dir() or not path.exists(), f"{path} is a file, where {command} needs a folder. {cure}")
    require(
        command not in ("eval", "prepare") or not _has_written(folder, "train"),
        f"{folder} holds a training run, whose summary {command} would overwrite. Choose another output_dir.",
    )
    # A run's own checkpoints may replace its draft. Nothing else may write among its outputs.
    run = folder.parent
    require(
        (folder.name, command) not in (("eval", "eval"), ("eval", "prepare"), ("draft", "export"))
        or not _has_written(run, "train")
        or (command == "eval" and (not outputs.present(folder) or command in _read_owners(folder)))  # the run has none
        or (command == "export" and any(checkpoint.is_relative_to(run) for checkpoint in checkpoints)),
        f"{folder} belongs to the training run in {run}. Choose another output_dir.",
    )

    digests = _read_owners(folder).get(command)
    is_ours = _has_written(folder, command)
    for name in outputs.present(folder):
        path = folder / name
        if (command, name) == ("train", "summary.json") and is_written_by("prepare", folder):
            continue  # a recipe names one folder for both
        foreign = f"{path} was not written by blockdraft {command}, which would write over it. {cure}"
        require(is_ours and (digests is not None or (command, name) not in NOT_YET_WRITTEN), foreign)
        if digests is not None and name in outputs.replaced:
            require(name in digests and path.is_file(), foreign)
            require(
                digests[name] in (None, file_digest(path)),
                f"{path} has changed since blockdraft {command} wrote it, and would be written over. {cure}",
            )


def _has_written(folder: Path, command: str) -> bool:
    with suppress(UserError):
        if command in _read_owners(folder):
            return True
    return is_written_by(command, folder)


def _read_owners(folder: Path) -> dict[str, Digests]:
    file = folder / OWNERS
    if not file.exists():
        return {}
    match object_in(file.read_bytes()):
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer blockdraft. Upgrade, or choose another output_dir.")
        case {"commands": dict(commands)} if all(isinstance(digests, dict) for digests in commands.values()):
            return commands
    raise UserError(f"{file} is damaged, or is not blockdraft's. Move it away, or choose another output_dir.")


def _write_owners(folder: Path, commands: dict[str, Digests]) -> None:
    if commands:
        write_json(folder / OWNERS, {"format": FORMAT_VERSION, "commands": commands})
    else:
        (folder / OWNERS).unlink(missing_ok=True)


@contextmanager
def _noted(folder: Path, command: str) -> Iterator[None]:
    outputs = OUTPUTS[command]
    if not outputs.replaced:
        yield
        return
    commands = _read_owners(folder)
    _write_owners(folder, {**commands, command: dict.fromkeys(outputs.replaced)})
    try:
        yield
    finally:
        # A full disk leaves the digests unknown, and must not hide the job's own error.
        with suppress(OSError, UserError):
            commands |= _read_owners(folder)  # `build` revises its plan in the midst of another phase
            commands.pop(command, None)
            present = outputs.present(folder)
            if present:
                commands[command] = {name: file_digest(folder / name) for name in outputs.replaced if name in present}
            _write_owners(folder, commands)
            if (command, folder.name) == ("export", "draft"):
                _note_in_run(folder.parent, commands.get(command, {}))


def _note_in_run(run: Path, exported: Digests) -> None:
    """Tell a run that one of its own checkpoints is now its draft."""
    commands = _read_owners(run)
    if "train" in commands:
        commands["train"] |= {f"draft/{name}": digest for name, digest in exported.items()}
        _write_owners(run, commands)
