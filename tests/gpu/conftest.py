import gc

import pytest


@pytest.fixture(autouse=True)
def room():
    """A compiled model refers to itself, so only a collection gives its memory back before the next check."""
    gc.collect()
