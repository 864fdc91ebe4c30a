"""Join the user's Ray cluster, or start a private one that talks to loopback only."""

import logging
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, utils
from ray._private.node import Node

from actors.runtime.draining import hearing_notices, hold_vital_nodes
from actors.runtime.environment import environment
from actors.runtime.interrupts import scratch_folders
from actors.runtime.killing import kill_trees
from actors.runtime.watchdog import NodeProbe, dead_process, watching
from pipeline.errors import UserError, first_line
from pipeline.files import cache_home

LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # or Ray reports that it does not report
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its own address through a public DNS server
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Nobody reads a private cluster's statistics. Nor can an actor use a worker that was started without its environment.
UNUSED_WORK = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}
KERNEL_CACHE = "TORCHINDUCTOR_CACHE_DIR"
FOLDER_PREFIX = "blockdraft-"
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
LONGEST_ROOT = 11  # bytes. Ray's sockets lie below it, and their paths may not pass 107.


def private_home(folder: Path) -> dict[str, str]:
    """Return the environment for a Ray head. Without this file in its home, a head probes cloud metadata addresses."""
    (folder / BOOTSTRAP_FILE).write_text("{}\n")
    return {"HOME": str(folder)}


def cluster_address(configured: str | None) -> str | None:
    """Return None for a private cluster. `ray job submit` sets RAY_ADDRESS."""
    address = configured or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


@contextmanager
def connected(
    configured_address: str | None, store_gb: float | None = None, on_loss: Callable[[str], None] = print
) -> Iterator[None]:
    """Connect for a while. A connection that is already open is used as it is, and left open.

    If the cluster is lost, `on_loss` is told what happened, and then this process ends. If Ray gives notice of
    that, the process gets SIGTERM, and so has time to save.
    """
    address = cluster_address(configured_address)
    if ray.is_initialized():
        yield
    elif address is None:
        with _private_cluster(store_gb), watching(dead_process, on_loss), hearing_notices(on_loss):
            yield
    else:
        with _joined_cluster(address), watching(NodeProbe(), on_loss), hearing_notices(on_loss):
            hold_vital_nodes()
            yield


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    try:
        _init(address)
    except Exception as error:  # Ray raises bare ones too
        raise UserError(
            f"The Ray cluster at {address} cannot be joined ({first_line(error)}). Check cluster.address, "
            "RAY_ADDRESS and the cluster's token, or unset both addresses to start a private cluster."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_cluster(store_gb: float | None) -> Iterator[None]:
    root = Path(tempfile.gettempdir())
    if len(os.fsencode(root)) > LONGEST_ROOT:
        root = Path("/tmp")
    _remove_abandoned(root)
    folder = Path(tempfile.mkdtemp(prefix=f"{FOLDER_PREFIX}{os.getpid()}-", dir=root))
    scratch_folders.add(folder)
    switches = {**LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    ray_constants.ENABLE_RAY_CLUSTER = False  # the driver's own copy of the switch was read when ray was imported
    try:
        with environment(switches):
            _reload_authentication()
            _start_head(folder, store_gb)
            yield
    finally:
        _end_head(folder)


def _start_head(folder: Path, store_gb: float | None) -> None:
    # Inductor would keep its compiled kernels under TMPDIR. Once imported, it names that place in the variable too.
    kernels = os.environ.get(KERNEL_CACHE, "")
    if not kernels or Path(kernels).match(os.path.join(tempfile.gettempdir(), "torchinductor_*")):
        kernels = str(cache_home() / "kernels")
    actors_environment = {"HOME": str(Path.home()), "TMPDIR": str(folder), KERNEL_CACHE: kernels}
    try:
        with environment(private_home(folder)), _deaf_to_sigterm(), _without_monitors():
            _init(
                "local",
                include_dashboard=False,
                object_store_memory=int(store_gb * 1e9) if store_gb else None,
                runtime_env={"env_vars": actors_environment},
                _system_config=dict(UNUSED_WORK),
                _temp_dir=str(folder / "r"),  # Ray opens its own folder to everyone, so it lies inside a private one
            )
    except ValueError as error:
        raise UserError(f"Ray cannot start ({first_line(error)}). Check cluster.store_gb and /dev/shm.") from error
    except Exception as error:  # a bare one, where it has waited too long
        raise UserError(
            f"Ray did not start ({first_line(error).partition('. ')[0].rstrip('.')}). The machine may be too busy, or "
            f"short of memory or of space in {folder.parent}. Run the same command again."
        ) from error


@contextmanager
def _without_monitors() -> Iterator[None]:
    """Leave out the autoscaler, the relay of logs and all of the dashboard that can be. `ray.init` has no switches."""
    starters = ("start_monitor", "start_log_monitor", "start_api_server")
    unused: dict[str, Any] = dict.fromkeys(starters, lambda node, **options: None)
    with patch.multiple(Node, **unused), patch.object(utils, "get_dashboard_dependency_error", ImportError):
        yield


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Block SIGTERM in the processes that start meanwhile, and so in the actors that the raylet starts later.

    Slurm and systemd signal every process of a job, and Ray's must last until the driver has saved.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _init(address: str, **options: Any) -> None:
    """Connect without Ray's two SIGTERM handlers: Python's exits without a message, and the native one dumps stacks."""
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    with patch.object(utils, "set_sigterm_handler", lambda sigterm_handler: None):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


def _end_head(folder: Path) -> None:
    """Stop every process of the cluster. Ray's own shutdown misses a half-started head and the raylet's agents."""
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if any(str(folder) in argument for argument in child.cmdline()):
                processes += [child, *child.children(recursive=True)]
    if node := ray._private.worker._global_node:
        for started in chain.from_iterable(node.all_processes.values()):
            started.process.terminate = started.process.kill  # or Ray waits for each to hear SIGTERM
    try:
        ray.shutdown(wait_for_processes=True)
    finally:
        kill_trees(processes)
        shutil.rmtree(folder, ignore_errors=True)
        scratch_folders.discard(folder)


def _reload_authentication() -> None:
    """Have Ray read its mode and token again. By itself it does so once, when it is imported."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _is_running(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _remove_abandoned(root: Path) -> None:
    """Remove the folders of jobs that were killed outright."""
    for folder in root.glob(f"{FOLDER_PREFIX}*-*"):
        owner = folder.name.split("-")[1]
        with suppress(OSError, psutil.AccessDenied):
            if owner.isdigit() and not _is_running(int(owner)) and (folder / BOOTSTRAP_FILE).exists():
                shutil.rmtree(folder)
