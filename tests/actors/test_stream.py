import gc
import os
import time
from contextlib import contextmanager

import pytest

from actors.runtime.actor import Actor
from actors.runtime.faults import Fault
from actors.runtime.group import Group
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import ResourceRequest
from actors.stream import Stream, Window
from actors.stream_bench import Receiver, Sender, store_bytes
from pipeline.data.sampling.feeds import Feed
from pipeline.errors import UserError
from tests import runs, tiny

TOKENS = 100
WINDOW = 4
BATCH_BYTES = TOKENS * 48 * 1024


class TroubledSender(Sender):
    """Has its trouble at micro-batch 25, for as long as the folder holds a file that asks for it."""

    def __init__(self, hardware, folder):
        super().__init__(hardware, TOKENS)
        self.folder = folder
        self.begun = []

    def begin_capture(self, batch):
        self.begun.append(batch)

    def finish_capture(self):
        batch = self.begun.pop(0)
        for trouble in sorted(self.folder.iterdir())[: int(batch[0].input_ids[0] == 25)]:
            trouble.unlink()
            if trouble.suffix == ".hang":
                time.sleep(3600)
            raise {".error": OSError, ".memory": MemoryError}[trouble.suffix](f"trouble {trouble.stem}")
        return super().finish_capture()


class SlowReceiver(Receiver):
    batches = 0

    def accumulate(self, capture):
        self.batches += 1
        time.sleep(5 if self.batches == 40 else 0.02)
        assert capture is not None, "the capture is missing"
        super().accumulate(capture)


def feed_of(ids):
    return Feed.alone(tiny.whole_batch(ids, [0], 1), tiny.whole_crops(ids))


@contextmanager
def streaming(folder, troubles, warnings):
    for name in troubles:
        (folder / name).touch()
    with (
        reserve(
            [ResourceRequest("capturers", 1, 0), ResourceRequest("trainers", 1, 0)], Hardware("cpu", "float32", 1), 20
        ) as placements,
        Pool(
            placements["capturers"],
            Supervision(20, 1, warnings.append),
            lambda place: Actor(place, TroubledSender, folder),
        ) as senders,
        Group([Actor(placements["trainers"][0], SlowReceiver, TOKENS)], 60) as receivers,
        Stream(((feed_of([n, n]), 0) for n in range(50)), senders, receivers, Window(WINDOW)) as stream,
    ):
        yield stream, receivers


def settled_batches():
    """Ray unpins a released capture a moment later. The stream stands still meanwhile, so one that it holds stays."""
    deadline = time.monotonic() + 5
    while (batches := store_bytes() / BATCH_BYTES) > WINDOW + 0.5 and time.monotonic() < deadline:
        time.sleep(0.01)
    return batches


def drain(stream, receivers, held):
    for _ in range(50):
        stream.hand_over(lambda captures, finite: receivers.send(0, Receiver.accumulate, *captures))
        held.append(settled_batches())
    receivers.finish()


class Recorder:
    def __init__(self, hardware):
        self.seen = []

    def plain(self):
        self.seen.append("plain")
        return list(self.seen)

    def begin(self, name):
        self.seen.append(name)

    def finish(self):
        self.seen.append("finish")
        return None, None

    def close(self):
        self.seen.clear()


@pytest.mark.system
def test_work_is_begun_ahead_but_never_past_a_plain_call(cluster):
    with (
        reserve([ResourceRequest("capturers", 1, 0)], Hardware("cpu", "float32", 1), 20) as placements,
        Pool(placements["capturers"], Supervision(60, 0, print), lambda place: Actor(place, Recorder)) as pool,
    ):
        for name in (None, None, "a", "b", None, "c"):
            pool.submit_storing(Recorder.begin, Recorder.finish, name) if name else pool.submit(Recorder.plain)
        seen = pool.result(pool.submit(Recorder.plain))
    assert seen == ["plain", "plain", "a", "b", "finish", "finish", "plain", "c", "finish", "plain"]


def assert_store_empties():
    gc.collect()
    runs.wait_until(lambda: store_bytes() < BATCH_BYTES / 2, 20)


@pytest.mark.system
def test_fifty_batches_stay_within_the_window_and_a_hung_actor_is_replaced(cluster, tmp_path):
    held = []
    warnings = []
    with streaming(tmp_path, ["1.hang"], warnings) as (stream, receivers):
        drain(stream, receivers, held)
        waits = stream.take_waits()
        receivers.send(0, Receiver.accumulate, None)
        with pytest.raises(Fault, match="trainer 0 failed: AssertionError: the capture is missing"):
            runs.wait_until(lambda: not receivers.running())
    assert WINDOW - 1.5 < max(held) < WINDOW + 0.5
    assert warnings == [
        "Restarting an actor: an actor running the target made no progress within cluster.timeout=20 seconds."
    ]
    assert waits.trainer_wait > 10
    assert waits.capturer_wait > 0
    assert_store_empties()


@pytest.mark.system
@pytest.mark.parametrize(
    ("troubles", "message"),
    [
        (["1.error", "2.error"], "Gave up after 2 failures .* OSError: trouble 1"),
        (["1.memory"], "Lower train.row_tokens"),
    ],
)
def test_an_error_midway_is_reported_and_leaves_the_store_empty(troubles, message, cluster, tmp_path):
    held = []
    with pytest.raises(UserError, match=message), streaming(tmp_path, troubles, []) as (stream, receivers):
        drain(stream, receivers, held)
    assert 20 < len(held) <= 25
    assert max(held) < WINDOW + 0.5
    assert_store_empties()


class Mortal:
    def __init__(self, hardware, folder):
        self.folder = folder

    def check(self):
        while (self.folder / "dead").exists():
            time.sleep(0.01)

    def work(self, is_fatal):
        if is_fatal and not (self.folder / "dead").exists():
            (self.folder / "dead").touch()
            os._exit(1)
        return os.getpid()

    def close(self):
        pass


@pytest.mark.system
def test_the_living_take_a_dead_actors_work_while_it_restarts(cluster, tmp_path):
    with (
        reserve([ResourceRequest("capturers", 2, 0)], Hardware("cpu", "float32", 1), 20) as places,
        Pool(places["capturers"], Supervision(120, 1, print), lambda place: Actor(place, Mortal, tmp_path)) as pool,
    ):
        pool.on_every_start(Mortal.check)  # which the replacement never gets through
        first, second = (pool.result(call) for call in pool.on_each(Mortal.work, False))
        calls = [pool.submit(Mortal.work, number == 0) for number in range(6)]
        assert [pool.result(call) for call in calls] == [second] * 6 != [first] * 6
