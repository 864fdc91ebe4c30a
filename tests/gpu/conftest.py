import gc

import pytest


@pytest.fixture(autouse=True)
def room():
    """A compiled model refers to itself, so only a collection gives its memory back before the next check."""
    gc.collect()


@pytest.fixture
def folder(tmp_path):
    """A place for jobs. The ends of their logs go into the part's own, which outlasts it."""
    yield tmp_path
    for log in sorted(tmp_path.rglob("*.log")):
        print(f"\n{log.relative_to(tmp_path)}:\n{log.read_text(errors='replace')[-10_000:]}")
