"""Checkpoints: whole tensors by parameter name, so that any number of trainers can load them.

A checkpoint is written under a hidden name and renamed once it is on disk, and its digests are checked before use.
"""

import json
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.registry import config_type
from pipeline.errors import UserError, first_line, require
from pipeline.files import digest, file_digest, object_in, replacing, sync, write_json

FORMAT_VERSION = 3
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
BEST = "best"


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True, kw_only=True)
class RunState:
    step: int  # steps done
    skipped_steps: int
    skipped_in_a_row: int
    run_id: str  # W&B's
    identity: dict[str, Any]  # every value and fingerprint that decides the result
    drafter_kind: str
    drafter: dict[str, Any]
    dtype: str  # of training, and so of the export
    # For the launch commands.
    target_path: str
    target_type: str
    target_architecture: str | None
    target_commit: str | None  # on the Hub
    tensor_parallel: int  # what an engine needed to load the target
    trust_remote_code: bool
    # To read the data again, should the run's record be lost.
    date: str | None  # on which the run began, for chat templates that write it
    data_rules: int
    mask_rules: int
    commits: dict[str, str] | None  # of all that the run takes from the Hub
    # For the export to say what lengths it has not seen.
    longest_trained: int | None = None  # tokens, of a prompt with its reply
    too_long_records: int = 0  # that were left out or cut

    def with_progress_of(self, other: "RunState") -> "RunState":
        return replace(
            self, step=other.step, skipped_steps=other.skipped_steps, skipped_in_a_row=other.skipped_in_a_row
        )

    def after_step(self, skipped: bool, is_cause_known: bool = False) -> "RunState":
        """A bad session counts once in a streak, as a bad sample does. Until a step has been applied, all count."""
        if not skipped:
            return replace(self, step=self.step + 1, skipped_in_a_row=0)
        in_a_row = self.skipped_in_a_row + (not is_cause_known or self.skipped_steps == self.step)
        return replace(self, step=self.step + 1, skipped_steps=self.skipped_steps + 1, skipped_in_a_row=in_a_row)

    @property
    def config(self) -> DrafterConfig:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in self.drafter.items()}
        return config_type(self.drafter_kind)(**values)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: RunState

    def weights(self) -> dict[str, Tensor]:
        """Load the weights, which are fp32 whatever the dtype of training."""
        return load_file(self.folder / WEIGHTS)

    def optimizer(self) -> dict[str, Tensor]:
        """Load Adam's moments, as `exp_avg.NAME` and `exp_avg_sq.NAME`."""
        return load_file(self.folder / OPTIMIZER)


Upgrade = Callable[[dict[str, Any], Path], dict[str, Any]]  # from what a folder's state.json holds to this format


def open_checkpoint(folder: Path, upgrade: Upgrade = lambda stored, folder: stored) -> Checkpoint:
    try:
        stored = json.loads((folder / STATE).read_bytes())
        require(stored["format"] <= FORMAT_VERSION, f"{folder} was written by a newer blockdraft. Upgrade to read it.")
        stored = upgrade(stored, folder)
        digests = stored["sha256"]
        for name in (WEIGHTS, OPTIMIZER):
            if file_digest(folder / name) != digests[name]:
                raise ValueError(f"{name} has changed since it was written")
        if digest(stored["state"]) != digests["state"]:
            raise ValueError(f"{STATE} has changed since it was written")
        return Checkpoint(folder, RunState(**stored["state"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged ({first_line(error)}).") from error


def _remove(folder: Path) -> None:
    """Delete our own files, the state first. Anything else in the folder stays, and so then does the folder."""
    for name in (STATE, WEIGHTS, OPTIMIZER):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


class Checkpoints:
    """The `checkpoints/` folder of one run."""

    def __init__(self, root: Path, upgrade: Upgrade = lambda stored, folder: stored) -> None:
        self.root = root
        self._upgrade = upgrade

    def open(self, step: int) -> Checkpoint:
        return open_checkpoint(self.folder(step), self._upgrade)

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        folders = (path for path in self.root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
        ours = (path for path in folders if any((path / name).exists() for name in (STATE, WEIGHTS, OPTIMIZER)))
        return sorted(int(path.name.removeprefix("step-")) for path in ours)

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Return the newest checkpoint that is whole."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.open(step)
            except DamagedCheckpoint as error:
                warn(f"{error} Looking for an earlier one.")
        require(not steps, f"Every checkpoint in {self.root} is damaged. Restore one, or choose another output_dir.")
        return None

    def unchecked_state(self) -> dict[str, Any] | None:
        """Return the newest state that can be read, without checking it or the weights beside it."""
        for step in reversed(self.steps()):
            file = self.folder(step) / STATE
            match object_in(file.read_bytes()) if file.is_file() else None:
                case {"state": dict(state)}:
                    return state
        return None

    def write(self, state: RunState, weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> None:
        partial = self.root / ".writing"
        final = self.folder(state.step)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            for name, tensors in ((WEIGHTS, weights), (OPTIMIZER, optimizer)):
                with replacing(partial / name) as file:
                    save_file(tensors, file)
            digests = {name: file_digest(partial / name) for name in (WEIGHTS, OPTIMIZER)}
            digests["state"] = digest(asdict(state))
            write_json(partial / STATE, {"format": FORMAT_VERSION, "sha256": digests, "state": asdict(state)})
            sync(partial)
            if final.exists():  # a damaged one that the run fell back from, perhaps with the user's files in it
                for name in (WEIGHTS, OPTIMIZER, STATE):
                    (partial / name).replace(final / name)
            else:
                partial.rename(final)
            sync(self.root)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"The checkpoint of step {state.step} could not be written to {self.root} ({first_line(error)}). "
                "Earlier checkpoints are untouched. Free some disk space and run the same command to resume."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, newest: int, keep: int, protected: Collection[int] = ()) -> None:
        """Keep the last `keep` up to `newest`, which has just been written, and the best."""
        best = followed(self.root / BEST).resolve()
        for step in [step for step in self.steps() if step <= newest][:-keep]:
            if step not in protected and self.folder(step).resolve() != best:
                _remove(self.folder(step))

    def remove(self, step: int) -> None:
        if step in self.steps():
            _remove(self.folder(step))

    def mark_best(self, step: int) -> None:
        if (self.root / BEST).is_dir() and not (self.root / BEST).is_symlink():
            return  # a copy of the run has followed the link, and that folder is now the user's
        link = self.root / f".{BEST}.partial"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(self.folder(step).name)
        except OSError:  # a mounted bucket may have no links
            link.write_text(self.folder(step).name)
        link.replace(self.root / BEST)


def followed(path: Path) -> Path:
    """Where there are no links, `best` is a file that names its checkpoint."""
    return path.parent / path.read_text(errors="replace") if path.name == BEST and path.is_file() else path
