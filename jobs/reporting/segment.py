"""One segment of a W&B run, from `init` to `finish`, with its own process of W&B's. No other file calls W&B."""

import glob
import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import ValidationError

from actors.runtime.environment import environment
from actors.runtime.interrupts import STOPPED, scratch_folders
from actors.runtime.killing import kill_trees
from jobs.config.schema import WandbSettings
from jobs.config.values import Values
from jobs.folders.paths import lasting_path
from jobs.reporting.console import warn
from jobs.reporting.panels import AXES, Row
from jobs.reporting.segment_file import mended_records
from pipeline.errors import UserError, first_line, require

MODES = {"offline": "offline", "online": "online", "disabled": "disabled", "dryrun": "offline", "run": "online"}
USUAL = {"WANDB_SILENT": "true", "WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "30"}
KEY_SECONDS = 10  # for which W&B tries to verify a key, unless WANDB_HTTP_TIMEOUT says otherwise
LAST_WORD_SECONDS = 5
LINKS = ("latest-run", "debug.log", "debug-internal.log")  # W&B replaces whatever has these names


class Unreachable(Exception):
    pass


def mode_of(chosen: WandbSettings) -> str:
    """Return the mode from wandb.mode or WANDB_MODE. An API key alone uploads nothing: it may be for other programs."""
    mode = chosen.mode or os.environ.get("WANDB_MODE") or "offline"
    require(mode in MODES, f"WANDB_MODE is {mode!r}. Set it to online, offline or disabled.")
    return MODES[mode]


def check_tracking(chosen: WandbSettings) -> None:
    """Refuse variables that W&B does not take, and a key that its server does not, without starting a run there."""
    mode = mode_of(chosen)
    if mode == "disabled":
        return
    import wandb
    from wandb.env import get_http_timeout

    if wandb.run is not None:  # a build's, which has passed this check
        return
    if root := os.environ.get("WANDB_DIR"):
        lasting_path(root).mkdir(parents=True, exist_ok=True)
    with _service(mode), suppress(Unreachable):
        if mode == "online":
            with _asking(get_http_timeout(KEY_SECONDS)):
                require(wandb.login(verify=True), "there is no key")


class Segment:
    def __init__(self, mode: str, folder: Path, names: Values, config: Values, is_first: bool) -> None:
        """Start or resume the run. `names` are arguments of `init`, which win over W&B's variables."""
        import wandb

        self.is_online = mode == "online"
        root = lasting_path(os.environ.get("WANDB_DIR") or str(folder))
        links = [root / "wandb" / name for name in LINKS]
        with ExitStack() as stack:
            given = stack.enter_context(_service(mode))
            # The console shows prompts, the code's diff may hold a file of them, and a remote's URL a token.
            options = wandb.Settings(
                console="off",
                save_code=False,
                git_remote="",
                x_transaction_log_flush_interval=1,
                symlink=all(link.is_symlink() or not os.path.lexists(link) for link in links),
                finish_timeout_raises=True,
                resume=(given.resume if is_first else None) or "allow",
                project=given.project or "blockdraft",
                run_name=given.run_name or folder.name,
            )
            with _asking(given.init_timeout), _without_arguments():
                self._run = wandb.init(**names, dir=root, config=config, settings=options)
                for section, axis in AXES.items():
                    self._run.define_metric(f"{section}/*", step_metric=axis, step_sync=False)
                self.latest = dict(self._run.summary.items()) if self.is_online else self._latest_on_disk()
            self.close = stack.pop_all().close

    @property
    def whereabouts(self) -> str:
        if self.is_online:
            return f"W&B: the run is at {self._run.url}"
        segments = f"{shlex.quote(self._run.settings.wandb_dir)}/offline-run-*-{shlex.quote(self._run.id)}*"
        return f"W&B: the run is offline (wandb.mode, WANDB_MODE). To upload it later: wandb sync {segments}"

    def is_alive(self) -> bool:
        with suppress(Exception):  # W&B's own errors, and those of the socket to its process
            self._run.summary.keys()
            return True
        return False

    def configure(self, config: Values) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log(self, row: Row) -> None:
        """Log the next row. Offline it is numbered here, as W&B would count from 0 again and drop repeated numbers."""
        self.latest |= {**row, "_step": self.latest.get("_step", -1) + 1}
        self._run.log(row, step=None if self.is_online else self.latest["_step"], commit=True)

    def log_report(self, page: str, by_position: list[float]) -> None:
        import wandb

        row: Row = {"result/report": wandb.Html(page, inject=False)}
        if by_position:
            shares = wandb.Table(["position", "accepted"], [list(pair) for pair in enumerate(by_position, 1)])
            row["result/by_position"] = wandb.plot.bar(shares, "position", "accepted", "Acceptance by position")
        self.log(row)

    def finish(self, status: int) -> None:
        """End the run. W&B shows status 0 as finished and any other as failed, so a stop is marked as a pre-emption."""
        if status == STOPPED:
            self._run.mark_preempting()
        folder = shlex.quote(self._run.settings.sync_dir)
        try:
            self._run.finish(exit_code=status)
        except TimeoutError:
            warn(f"W&B did not take the end of the run in time. To upload it: wandb sync --include-online {folder}")

    def _latest_on_disk(self) -> Row:
        """Return the last value of each key in the run's earlier segments. A kill loses a segment's last seconds."""
        from wandb.proto.wandb_internal_pb2 import Record

        settings = self._run.settings
        files = set(Path(settings.wandb_dir).glob(f"*run-*/run-{glob.escape(settings.run_id)}.wandb"))
        latest: dict[str, str] = {}
        for file in sorted(
            files - {Path(settings.sync_file)}, key=lambda file: file.parent.name.removeprefix("offline-")
        ):
            with suppress(Exception):  # whatever a damaged file gives. What it lacks is sent again.
                for record in map(Record.FromString, mended_records(file)):
                    if record.HasField("run") and record.run.project != settings.project:
                        break
                    latest |= {item.key or "/".join(item.nested_key): item.value_json for item in record.history.item}
                    if record.history.HasField("step"):
                        latest["_step"] = str(record.history.step.num)
        return {name: json.loads(value) for name, value in latest.items()}


@contextmanager
def _service(mode: str) -> Iterator[Any]:
    """Run W&B's process, and yield the settings that it has read from its files and variables."""
    import wandb

    present = {name: value for name, value in os.environ.items() if name.startswith("WANDB_")}
    # Compose passes an unset variable on as an empty one, and a caller's own process of W&B's has other settings.
    given = {name: value for name, value in present.items() if value and name != "WANDB_SERVICE"}
    wanted = {**USUAL, **given, "WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}
    with environment(present | wanted), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        scratch_folders.add(Path(scratch))
        others = psutil.Process().children()
        own = []
        hook = sys.excepthook
        try:
            with _asking(), environment({"TMPDIR": scratch}):  # where its process leaves folders
                settings = wandb.setup().settings
            sys.excepthook = hook  # or a traceback is printed once for each process that W&B has started
            own = [child for child in psutil.Process().children() if child not in others]
            yield settings
        finally:
            with suppress(Exception, SystemExit):  # if that process has died
                wandb.teardown()
            # After a signal it hangs up, and then reports a failure, which must not come after the next segment.
            kill_trees(psutil.wait_procs(own, timeout=LAST_WORD_SECONDS)[1])
            scratch_folders.discard(Path(scratch))


@contextmanager
def _asking(patience: float = float("inf")) -> Iterator[None]:
    """Tell a refusal, which comes at once, from a server that is down, which W&B tries until its patience ends."""
    began = time.monotonic()
    try:
        yield
    except Exception as error:  # its own errors, pydantic's, and those of the socket to its process
        if time.monotonic() - began >= patience:
            raise Unreachable from error
        cause = first_line(error)
        if isinstance(error, ValidationError):
            cause = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise UserError(
            f"W&B cannot start ({cause}). Check wandb.* and the WANDB_* variables, or set wandb.mode=disabled."
        ) from error


@contextmanager
def _without_arguments() -> Iterator[None]:
    """Hide the command line from W&B, which would record it with any secrets in it."""
    arguments = sys.argv
    sys.argv = arguments[:1]
    try:
        yield
    finally:
        sys.argv = arguments
