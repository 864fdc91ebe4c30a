"""Caches from when everyone could read them."""

import re
from contextlib import suppress
from pathlib import Path

from pipeline.data.feature_cache import ENTRY
from pipeline.files import OTHERS, cache_home, make_private

PREPARED = re.compile(r"[0-9a-f]{24}")


def close_caches(chosen: list[Path]) -> None:
    """Close the entries of the usual caches and of these. A chosen folder stays as it is, since it may be /tmp."""
    usual = [cache_home() / "prepared", cache_home() / "features"]
    for cache in (*usual, *chosen):
        with suppress(OSError):  # it is not there yet
            if cache.stat().st_mode & OTHERS:
                _close_entries(cache)
            if cache in usual and not cache.is_symlink():
                make_private(cache)


def _close_entries(cache: Path) -> None:
    for entry in cache.iterdir():
        with suppress(OSError):  # it is another user's, or has just been evicted
            if ENTRY.fullmatch(entry.name):
                make_private(entry)
            elif PREPARED.fullmatch(entry.name) and (entry / "tokens.bin").exists():
                for path in (entry, *entry.iterdir()):
                    make_private(path)
