import hashlib
import sys

import numpy as np
import torch

from pipeline.blocks import Crop
from pipeline.data.feature_cache import FeatureCache
from tests import runs

ENTRY_BYTES = 100 * 4 * 32 * 2 + 4


def sample(number):
    return Crop.whole(np.arange(100) + number), [
        torch.full(size, number, dtype=torch.bfloat16) for size in ((100, 3, 32), (100, 32))
    ]


def holds(cache, number):
    ids, expected = sample(number)
    parts = [torch.empty_like(part) for part in expected]
    found = cache.get(ids, parts)
    assert not found or all(map(torch.equal, parts, expected))
    return found


def test_entries_are_keyed_on_identity_and_tokens(tmp_path):
    FeatureCache(tmp_path, 10**6, "target", (1, 2)).put(*sample(1))
    assert [holds(FeatureCache(tmp_path, 10**6, "target", (1, 2)), number) for number in (1, 2)] == [True, False]
    assert not holds(FeatureCache(tmp_path, 10**6, "target", (1, 3)), 1)
    assert not holds(FeatureCache(tmp_path, 10**6, "other", (1, 2)), 1)


def test_the_budget_is_shared_and_only_other_identities_are_evicted(tmp_path):
    (tmp_path / "notes.states").write_text("the user's")
    stale = FeatureCache(tmp_path, 3 * ENTRY_BYTES, "old")
    stale.put(*sample(0))
    caches = [FeatureCache(tmp_path, 3 * ENTRY_BYTES, "new") for _ in range(2)]
    for number in range(6):
        caches[number % 2].put(*sample(number))
    assert [holds(caches[0], number) for number in range(6)] == [True] * 3 + [False] * 3
    assert not holds(stale, 0)
    assert (tmp_path / "notes.states").exists()


def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path):
    cache = FeatureCache(tmp_path, 10**6)
    for damage in (lambda data: data[:-9], lambda data: b"\1" + data[1:]):
        cache.put(*sample(3))
        assert holds(cache, 3)
        (file,) = tmp_path.glob("*.states")
        file.write_bytes(damage(file.read_bytes()))
        assert not holds(cache, 3)


def test_a_full_disk_costs_only_the_entry(tmp_path):
    cache = FeatureCache(tmp_path, 10**6)
    cache.put(*sample(1))
    with runs.writes_fail_past(1000):
        cache.put(*sample(2))
    assert [holds(cache, number) for number in (1, 2)] == [True, False]
    assert not (tmp_path / ".partial").exists()


def test_a_killed_writer_leaves_only_whole_entries(tmp_path):
    code = f"""
from pathlib import Path
from tests.pipeline.test_feature_cache import FeatureCache, sample
cache = FeatureCache(Path({str(tmp_path)!r}), 10**9)
for number in range(20_000):
    cache.put(*sample(number))
"""
    with runs.background([sys.executable, "-c", code], tmp_path / "log") as writer:
        runs.wait_until(lambda: len(list(tmp_path.glob("*.states"))) > 20, process=writer)
        writer.kill()
        writer.wait()
    cache = FeatureCache(tmp_path, 10**9)
    count = len(list(tmp_path.glob("*.states")))
    assert all(holds(cache, number) for number in range(count))
    assert not (tmp_path / ".partial").exists()


def test_a_crop_is_read_from_its_own_entry_or_from_the_whole_samples(tmp_path):
    cache = FeatureCache(tmp_path, 10**6)
    ids, states = np.arange(20), torch.arange(40.0).view(20, 2)
    crop, other = Crop(ids, np.array([[2, 5], [9, 11]])), Crop(ids, np.array([[3, 6], [9, 11]]))
    found = torch.empty(5, 2)
    cache.put(crop, [states[crop.positions()]])
    assert [cache.get(one, [found]) for one in (other, crop)] == [False, True]
    assert torch.equal(found, states[[2, 3, 4, 9, 10]])
    cache.put(Crop.whole(ids), [states])
    assert cache.get(other, [found])
    assert torch.equal(found, states[[3, 4, 5, 9, 10]])
    # The releases' name for a whole sample.
    assert list(tmp_path.glob(f"*-{hashlib.sha256(ids.astype('<i8').tobytes()).hexdigest()[:32]}.states"))
