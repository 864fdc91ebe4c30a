"""Wait for room on a cluster that others use too.

Ray grants a placement group whole or not at all. A job that waits holds nothing else, so no two wait for each other.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray
from ray._private.ray_constants import KV_NAMESPACE_JOB
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray.experimental.internal_kv import _internal_kv_get

from pipeline.errors import require

POLL_SECONDS = 1  # no signal is heard meanwhile
NOTICE_SECONDS = 15
_waited = 0.0


def seconds_waited() -> float:
    """Return how long this process has waited for room, in all."""
    return _waited


def wait_for_turn(group: Any, needs: str, most_seconds: float | None, say: Callable[[str], None]) -> None:
    """Wait until Ray grants the placement group. `needs` opens each message, and says what the group is for."""
    global _waited
    began = time.monotonic()
    said_at = None
    while not group.wait(POLL_SECONDS):
        seconds = time.monotonic() - began
        is_over = most_seconds is not None and seconds > most_seconds
        if said_at is not None and time.monotonic() - said_at < NOTICE_SECONDS and not is_over:
            continue
        lacking = _lacking(group.bundle_specs)
        state = f"{needs}, and {', and '.join(lacking.values()) or 'no node has room for it yet'}."
        require(not is_over, f"{state} Run it later, or set cluster.wait_seconds=null to wait without limit.")
        require(
            said_at is None or not _held_by_entry_point() & lacking.keys(),
            f"{state} The job itself holds some, through an --entrypoint option of ray job submit, and so might wait "
            "for ever. "
            "Submit it without that option: its actors reserve what they need.",
        )
        say(f"{state} Waiting for its turn, {timedelta(seconds=round(seconds))} so far.")
        said_at = time.monotonic()
    if said_at is not None:
        _waited += time.monotonic() - began


def _lacking(bundles: list[dict[str, float]]) -> dict[str, str]:
    """Describe each resource of which too little is free."""
    free = ray.available_resources()
    total = ray.cluster_resources()
    return {
        name: f"the cluster has {free.get(name, 0):g} of its {total.get(name, 0):g} {name} free"
        for name, amount in sum(map(Counter, bundles), Counter[str]()).items()
        if free.get(name, 0) < round(amount, 4)  # Ray's precision
    }


def submission_id() -> str | None:
    """Return the id that `ray job submit` has given this job, if it was submitted."""
    config = json.loads(os.environ.get(RAY_JOB_CONFIG_JSON_ENV_VAR) or "{}")
    return (config.get("metadata") or {}).get("job_submission_id")


def _held_by_entry_point() -> set[str]:
    """Name the resources that `ray job submit` keeps for the driver, for as long as that runs."""
    stored = json.loads(
        _internal_kv_get(f"_ray_internal_job_info_{submission_id()}", namespace=KV_NAMESPACE_JOB) or "{}"
    )
    held = {"CPU": stored.get("entrypoint_num_cpus"), "GPU": stored.get("entrypoint_num_gpus")}
    return {name for name, amount in (held | (stored.get("entrypoint_resources") or {})).items() if amount}
