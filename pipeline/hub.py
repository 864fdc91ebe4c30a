"""A model's files: in a folder, or on the Hub at one commit, where each is fetched when it is needed."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pipeline.errors import UserError, first_line, require

ADAPTER_CONFIG = "adapter_config.json"
TEMPLATES = "additional_chat_templates/*.jinja"
ANSWER_SECONDS = 10  # after which the Hub counts as out of reach
DOWNLOADS = 8


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


@dataclass(frozen=True)
class ModelFiles:
    """A folder, or a Hub model at one commit, so that every node reads the same files."""

    name: str  # a folder's absolute path, or a Hub id
    key: str = "target.path"  # the setting that it came from
    commit: str | None = None
    listed: tuple[str, ...] = ()  # the commit's files
    hub_error: str | None = field(default=None, compare=False)  # if the Hub gave one, only cached files are listed

    def matching(self, *patterns: str) -> list[str]:
        """List the files that match one of these globs."""
        if self.commit is None:
            folder = Path(self.name)
            found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
            return sorted({str(file.relative_to(folder)) for file in found})
        return sorted(name for name in self.listed if any(PurePosixPath("/", name).match(f"/{p}") for p in patterns))

    def fetch(self, names: Iterable[str]) -> Path:
        """Return a local folder that holds at least these files."""
        if self.commit is None:
            return Path(self.name)
        from huggingface_hub import hf_hub_download

        try:
            with ThreadPoolExecutor(DOWNLOADS) as pool:
                list(pool.map(lambda name: hf_hub_download(self.name, name, revision=self.commit), names))
        except Exception as error:  # the Hub client raises its own, httpx's and the system's
            raise _not_fetched(self.name, self.key, error) from error
        return _cache_of(self.name, "model") / "snapshots" / self.commit


def find_model(name: str, key: str, revision: str | None = None) -> ModelFiles:
    """Find a folder or a Hub model, and fetch nothing. A folder has no revisions."""
    folder = Path(name).expanduser()
    if folder.exists() or not looks_like_hub_id(name):
        require(folder.is_dir(), f"{key}: there is no folder {name}. Give a model's folder or its Hub id.")
        files = ModelFiles(str(folder.resolve()), key)
    else:
        try:
            files = ModelFiles(name, key, *_current().resolve(name, "model", revision))
        except Exception as error:
            raise _not_fetched(name if revision is None else f"{name} at {revision}", key, error) from error
    require(
        files.matching("config.json", ADAPTER_CONFIG),
        f"{key}: {name} has no config.json. Give the folder or the Hub id that holds it.",
    )
    return files


def data_set_commit(name: str, revision: str | None) -> str | None:
    """Return the revision's commit. If the Hub cannot say, return the revision and leave the error to `datasets`."""
    with suppress(Exception):
        return _current().resolve(name, "dataset", revision).commit
    return revision


class Found(NamedTuple):
    commit: str
    listed: tuple[str, ...]
    hub_error: str | None = None


@dataclass
class Commits:
    """What each name on the Hub means to one job. It is asked once, so a branch cannot move under the job."""

    pinned: dict[str, str] = field(default_factory=dict)  # by KIND:ID@REVISION. Journals and checkpoints store this.
    prefer_cached: bool = False  # to the Hub's latest, for names that are not pinned
    _found: dict[str, Found] = field(default_factory=dict)

    def resolve(self, name: str, kind: str, revision: str | None) -> Found:
        revision = revision or "main"
        key = f"{kind}:{name}@{revision}"
        if key not in self._found:
            cached = _cached_commit(name, kind, revision) if self.prefer_cached else None
            self._found[key] = _look_up(name, kind, self.pinned.get(key) or cached or revision)
            self.pinned[key] = self._found[key].commit
        return self._found[key]


_commits: ContextVar[Commits] = ContextVar("commits")


@contextmanager
def resolving_with(commits: Commits) -> Iterator[None]:
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def pinned_commits() -> dict[str, str]:
    return dict(_current().pinned)


def _current() -> Commits:
    return _commits.get(Commits())


def _look_up(name: str, kind: str, revision: str) -> Found:
    """Ask the Hub. If it does not answer, take what the cache holds, as Transformers does."""
    from huggingface_hub import HfApi

    cache = _cache_of(name, kind)
    cached = _cached_commit(name, kind, revision)
    snapshot = ModelFiles(str(cache / "snapshots" / str(cached)))
    try:
        info: Any = HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=ANSWER_SECONDS)
    except Exception as error:
        if cached is None:
            raise
        return Found(cached, tuple(snapshot.matching("*", TEMPLATES)), first_line(error))
    commit = str(info.sha)
    # A name that stands for cached weights keeps them, or a job that fetches none would leave it useless offline.
    if commit != revision and not snapshot.matching("*.safetensors", "*.bin"):
        with suppress(OSError):  # a cache may be read-only
            (cache / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            (cache / "refs" / revision).write_text(commit)
    return Found(commit, tuple(file.rfilename for file in info.siblings or ()))


def _cached_commit(name: str, kind: str, revision: str) -> str | None:
    cache = _cache_of(name, kind)
    reference = cache / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if commit and (cache / "snapshots" / commit).is_dir() else None


def _cache_of(name: str, kind: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"{kind}s--{name.replace('/', '--')}"


def _not_fetched(name: str, key: str, error: Exception) -> UserError:
    return UserError(
        f"{key}: {name} is not a folder here and could not be fetched from the Hub ({first_line(error)}). "
        "Check the spelling, any revision and the network; for a private or gated model, set HF_TOKEN."
    )
