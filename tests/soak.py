"""`make soak`: a long run with seeded random kills must equal an unbroken one, in flat memory and a bounded store."""

import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import ray

from actors.runtime.cluster import LOOPBACK_ONLY, connected
from actors.stream_bench import store_bytes
from jobs.launch.quiet import quieten
from tests import runs, tiny

STEPS = 2000
KILLS = 20
SEED = 0
WINDOW = 4
OPTIONS = (f"train.steps={STEPS}", "train.checkpoint_every=25", f"cluster.window={WINDOW}", "cluster.max_restarts=20")
BATCH_BYTES = 48 * 4 * 32 * 4 + 2000  # tokens x states x hidden x fp32, and the pickled header


def start(folder, data):
    switches = {name: os.environ[name] for name in (*LOOPBACK_ONLY, "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
    command = runs.command_line("train", folder, data, *OPTIONS)
    return runs.background(
        command, folder.with_suffix(".log"), RAY_ADDRESS=ray.get_runtime_context().gcs_address, **switches
    )


def run_unbroken(folder, data, stored):
    """Returns how many MB each process grew by, from the run's second tenth to its last."""
    memory = []
    with start(folder, data) as job:
        runs.wait_until(lambda: runs.steps_logged(folder) > STEPS // 10, process=job)
        processes = [job, *(runs.actors_of(psutil.Process(), name)[0] for name in ("TargetWorker", "Trainer"))]
        while runs.steps_logged(folder) < STEPS - 50:
            memory.append([process.memory_full_info().uss / 1e6 for process in processes])
            stored.append(store_bytes())
            time.sleep(0.5)
        assert job.wait(120) == 0
    tenth = len(memory) // 9
    growth = np.mean(memory[-tenth:], 0) - np.mean(memory[:tenth], 0)
    return dict(zip(("driver", "capturer", "trainer"), growth.round(1).tolist(), strict=True))


def run_with_kills(folder, data, stored):
    choices = random.Random(SEED)
    kills = [
        (step, choices.choice(["TargetWorker", "Trainer", "job"]))
        for step in sorted(choices.sample(range(5, STEPS - 80, 10), KILLS))
    ]
    waiting = list(kills)
    while True:
        with start(folder, data) as job:
            while waiting:
                step, victim = waiting.pop(0)
                step = max(step, runs.steps_logged(folder) + 3)  # so that the last fault is over
                runs.wait_until(lambda step=step: runs.steps_logged(folder) >= step, 600, process=job)
                stored.append(store_bytes())  # this asks the driver too, so it must not be suspended yet
                job.suspend()
                print(f"Step {runs.steps_logged(folder)}: killing the {victim.lower()}", flush=True)
                if victim == "job":
                    break
                runs.actors_of(psutil.Process(), victim)[0].kill()
                job.resume()
            else:
                assert job.wait(600) == 0, folder.with_suffix(".log").read_text()
                return Counter(victim for _, victim in kills)


def main():
    quieten()
    os.environ["RAY_max_direct_call_object_size"] = "2000"  # noqa: SIM112 - tiny captures would otherwise bypass the store
    with tempfile.TemporaryDirectory() as scratch, connected("local", store_gb=0.2):
        os.environ["XDG_CACHE_HOME"] = scratch
        root = Path(scratch)
        stored = []
        data = tiny.write_lines(root / "chats.jsonl", tiny.chat_records(200))
        growth = run_unbroken(root / "unbroken", data, stored)
        kills = run_with_kills(root / "killed", data, stored)
        print(f"Kills: {dict(kills)}. Growth in MB: {growth}. In the store: {max(stored) / BATCH_BYTES:.1f}.")
        runs.assert_same_run(root / "killed", root / "unbroken")
        assert max(growth.values()) < 20
        assert 0 < max(stored) <= 2 * WINDOW * BATCH_BYTES  # the window, and those that Ray has yet to unpin
        print(f"After {STEPS} steps, the losses and weights are bit-identical.")


if __name__ == "__main__":
    main()
