"""Give a job's inputs paths that outlast it, and say where a missing one was looked for."""

import glob
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.config.values import Values, flatten, input_paths, values_of
from jobs.folders.outputs import UPLOADS
from jobs.folders.paths import existing_path, is_here, is_rays_copy, is_submitted, is_url, local_path, places_for
from jobs.folders.privacy import SOURCES
from jobs.inputs.uploads import forget_earlier_uploads, lasting_input
from pipeline.errors import UserError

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
            existing_path(name) if is_handed_out and key != "target.path" else lasting_input(name, key, folder, data)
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
    forget_earlier_uploads([name for key in SOURCES for name in found.get(key, ())], folder)


def _note_on(name: str, key: str, error: str, folder: Path) -> str | None:
    """If the error is about this input, return a sentence on where it was looked for."""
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
