"""Give a job's inputs paths that outlast it, and say where a missing one was looked for."""

import glob
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, input_paths, values_of
from jobs.folders.outputs import RUN_ID, UPLOADS
from jobs.folders.paths import existing_path, is_here, is_rays_copy, is_submitted, is_url, local_path, places_for
from jobs.folders.privacy import HOLD_PROMPTS, SOURCES
from jobs.reporting.console import say
from pipeline.errors import UserError
from pipeline.files import digest, file_digest, keeping_private, object_in, replacing, write_json
from pipeline.hub import ADAPTER_CONFIG
from pipeline.serving.origin import PRIVATE_OPTIONS

BASE = "base_model_name_or_path"
LEFT_OUT = (
    "ray job submit --working-dir leaves out whatever .gitignore or .rayignore names. "
    "Put it on shared storage and give its whole path, or submit with RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1."
)
NOT_UPLOADED = "The job was submitted without --working-dir, so it has none of the submitter's files."


@contextmanager
def found_inputs(settings: Settings, folder: Path, is_handed_out: bool = False) -> Iterator[Settings]:
    """Yield the settings with each input where it is found, or with its copy in `folder` if Ray would delete it.

    A folder that `is_handed_out` must get no prompts, so it keeps only the target, which its launch commands name.
    """
    given = input_paths(settings)
    data = [local_path(name) for key in SOURCES for name in given.get(key, ())]
    data += [Path(match) for path in data if is_rays_copy(path) for match in glob.glob(str(path), recursive=True)]
    found = {
        key: [
            existing_path(name) if is_handed_out and key != "target.path" else _lasting(name, key, folder, data)
            for name in names
        ]
        for key, names in given.items()
    }
    values = dict(flatten(values_of(settings)))
    changes: Values = {}
    for key, names in found.items():
        moved = dict(zip(given[key], names, strict=True))
        changes[key] = [moved.get(name, name) for name in values[key]] if isinstance(values[key], list) else names[0]
    try:
        yield settings if found == given else with_values(settings, changes)
    except UserError as error:
        # Only its reader knows whether a name may be a Hub id, and whether the job can do without it.
        for key, names in found.items():
            for name in names:
                if note := _note_on(name, key, str(error), folder):
                    raise UserError(f"{error} {note}") from error
        raise
    _forget_earlier_versions([name for key in SOURCES for name in found.get(key, ())], folder)


def _forget_earlier_versions(data: list[str], folder: Path) -> None:
    """A record that the user has deleted must not live on in the copy of an earlier upload."""
    homes = list((folder / UPLOADS).glob("*-*"))
    used = [home for home in homes if any(f"/{home.name}/" in name for name in data)]
    inputs = {home.name.partition("-")[0] for home in used}
    for home in homes:
        if home not in used and home.name.partition("-")[0] in inputs:
            shutil.rmtree(home)


def _lasting(name: str, key: str, folder: Path, data: list[Path]) -> str:
    path = local_path(name)
    if is_url(name.removeprefix("file://")) or not (is_rays_copy(path) and is_here(str(path))):
        return existing_path(name)
    kept = _kept_copy(path, key, folder, data)
    say(f"Ray deletes the uploaded {name} later, so the job keeps it as {kept}")
    return kept


def _kept_copy(path: Path, key: str, folder: Path, data: list[Path]) -> str:
    """Name the copy by its input and its content, so that no later upload changes what an earlier job has named.

    Prompts stay private also where they come with another input: the job's `data`, or those of a run.
    """
    is_glob = not path.exists()
    if is_glob:
        top = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        inside = list(map(Path, glob.glob(str(path), recursive=True)))
    else:
        runs = [run for run in path.parents[:2] if key in ("draft", "checkpoint") and (run / RUN_ID).exists()]
        top = runs[0] if runs else path  # these two are read together with their run
        inside = [top, *top.rglob("*")]
    above = top if top.parent.name == "working_dir_files" else top.parent  # Ray's own names are left behind
    files = {str(file.relative_to(above)): file for file in inside if file.is_file()}
    adapter = object_in((top / ADAPTER_CONFIG).read_bytes()) if (top / ADAPTER_CONFIG).is_file() else {}
    changed = {BASE: _lasting(adapter[BASE], key, folder, data)} if _names_a_whole_model(adapter) else {}

    content = digest([{name: file_digest(file) for name, file in files.items()}, changed])
    uploaded_as = path.parts[path.parts.index("working_dir_files") + 2 :]
    home = folder / UPLOADS / f"{digest([key, uploaded_as])[:6]}-{content[:12]}"
    holders = [*(top / name for name in (*HOLD_PROMPTS, UPLOADS, "wandb")), *data]
    private = [home] if key in SOURCES else [home / one.relative_to(above) for one in holders if top in one.parents]
    with keeping_private([*private, *(home / name for name in files if name.endswith(PRIVATE_OPTIONS))]):
        for name, file in files.items():
            if not (home / name).exists():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                if changed and file == top / ADAPTER_CONFIG:
                    write_json(home / name, adapter | changed)
                    continue
                with replacing(home / name) as copy:
                    shutil.copyfile(file, copy)
    return os.path.join(glob.escape(str(home)) if is_glob else home, path.relative_to(above))


def _names_a_whole_model(adapter: dict[str, object]) -> bool:
    base = adapter.get(BASE)
    return isinstance(base, str) and bool(base) and not (local_path(base) / ADAPTER_CONFIG).exists()


def _note_on(name: str, key: str, error: str, folder: Path) -> str | None:
    """Add to an error about this input."""
    if name not in error or is_url(name):
        return None
    if Path(name).is_relative_to(folder / UPLOADS):
        return f"If a file is missing from it: {LEFT_OUT}" if error.startswith((f"{key}: ", f"{name} ")) else None
    if is_here(name) or not error.startswith(f"{key}: "):
        return None
    places = " and ".join(map(str, places_for(name)))
    if not is_submitted():
        return f"It was looked for in {places}." if places else None
    if not places:
        return f"It was looked for on {socket.gethostname()}, where the job's driver runs."
    why = LEFT_OUT if is_rays_copy(Path.cwd()) else NOT_UPLOADED
    return f"It was looked for on {socket.gethostname()}, in {places}. {why}"
