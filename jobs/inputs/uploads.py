"""Keep copies of the inputs that came with `ray job submit --working-dir`, since Ray deletes its own."""

import glob
import os
import shutil
from itertools import takewhile
from pathlib import Path

from jobs.folders.outputs import RUN_ID, UPLOADS
from jobs.folders.paths import existing_path, is_here, is_rays_copy, is_url, local_path
from jobs.folders.privacy import HOLD_PROMPTS, SOURCES
from jobs.reporting.console import say
from pipeline.files import digest, file_digest, keeping_private, object_in, replacing, write_json
from pipeline.hub import ADAPTER_CONFIG
from pipeline.serving.origin import PRIVATE_OPTIONS

BASE = "base_model_name_or_path"


def forget_earlier_uploads(data: list[str], folder: Path) -> None:
    """Delete the earlier copies of this data, so that a record which the user has deleted does not live on."""
    homes = list((folder / UPLOADS).glob("*-*"))
    used = [home for home in homes if any(f"/{home.name}/" in name for name in data)]
    inputs = {home.name.partition("-")[0] for home in used}
    for home in homes:
        if home not in used and home.name.partition("-")[0] in inputs:
            shutil.rmtree(home)


def lasting_input(name: str, key: str, folder: Path, data: list[Path]) -> str:
    """Return a path to this input that outlasts the job: its own, or that of a copy in `folder`."""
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
    changed = {BASE: lasting_input(adapter[BASE], key, folder, data)} if _names_a_whole_model(adapter) else {}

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
