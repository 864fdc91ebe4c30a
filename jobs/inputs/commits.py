"""The commits on the Hub that a run began with, and so goes on with."""

from pathlib import Path

from jobs.folders.outputs import JOURNAL, has_begun
from pipeline.data.journal import header_of
from pipeline.hub import Commits
from pipeline.training.checkpoint import Checkpoints

RESUMING = ("build", "regenerate", "train")


def commits_for(command: str, folder: Path) -> Commits:
    """Return the commits that the folder's work began with. Without an answer or a checkpoint there are none."""
    commits = Commits()
    if command not in RESUMING:
        return commits
    journal = header_of(folder / JOURNAL) if has_begun(folder) else None
    for record in (journal, Checkpoints(folder / "checkpoints").unchecked_state()):
        match record:
            case {"commits": dict(stored)}:
                commits.pinned |= {name: commit for name, commit in stored.items() if isinstance(commit, str)}
            case dict():  # it says nothing of commits, so it began with what was at hand
                commits.prefer_cached = True
    return commits
