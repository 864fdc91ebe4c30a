"""From settings to a connected cluster with a seat for every actor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from actors.capturer import CacheSetup, Capturer
from actors.cluster import cluster_address, connected
from actors.engine import EngineSetup
from actors.placement import Hardware, Need, Seat, choose_device, reserve, threads_each
from actors.pool import Pool, Supervision
from actors.sglang_engine import check_installation
from jobs.console import warn
from jobs.settings import Settings
from pipeline.errors import require
from pipeline.target.spec import TargetSpec

# SGLang fills a share of whatever is free when it starts. Beside a trainer, a count of tokens has to bound it instead.
SHARED_GPU_OPTIONS = {"mem_fraction_static": 0.9, "max_total_tokens": 32_768}


@dataclass(frozen=True)
class Layout:
    settings: Settings
    capturers: list[Seat]
    trainers: list[Seat]
    evaluators: list[Seat]

    def supervision(self, check: Callable[[], None] = lambda: None) -> Supervision:
        return Supervision(self.settings.cluster.timeout, self.settings.cluster.max_restarts, warn, check)

    def target_pool(
        self,
        target: TargetSpec,
        taps: tuple[int, ...] = (),
        cache: CacheSetup | None = None,
        check: Callable[[], None] = lambda: None,
        capture_requests: int = 1,
    ) -> Pool:
        chosen = self.settings.target
        shares = chosen.engine == "sglang" and 0 < self.capturers[0].gpus < 1
        options = {**(SHARED_GPU_OPTIONS if shares else {}), **chosen.options}
        setup = EngineSetup(
            target,
            chosen.engine,
            taps,
            chosen.tensor_parallel,
            options,
            capture_requests,
            self.settings.decode.batch_size,
        )
        return Pool(
            self.capturers, self.supervision(check), Capturer, setup, cache, self.settings.data.template_options
        )


@contextmanager
def open_layout(settings: Settings, folder: Path, training: bool = False, evaluating: bool = False) -> Iterator[Layout]:
    """`evaluating` asks for an actor that scores checkpoints, if the layout has room for one."""
    cluster, tensor_parallel = settings.cluster, settings.target.tensor_parallel
    one_each = cluster.trainers == cluster.capturers == tensor_parallel == 1
    require(
        one_each or not cluster.share_gpu,
        "cluster.share_gpu puts one trainer and one engine on one GPU. Set it to false for more of either.",
    )
    if settings.target.engine == "sglang" and cluster_address(cluster.address) is None:
        check_installation(for_capture=training)  # on a cluster, only the actors' nodes need it
    with connected(cluster.address, cluster.store_gb):
        device = choose_device(cluster.device)
        only_gpu = one_each and ray.cluster_resources().get("GPU") == 1
        shared = training and (only_gpu if cluster.share_gpu is None else cluster.share_gpu)
        needs = [
            Need("capturers", cluster.capturers, 0.5 if shared else tensor_parallel, cluster.capturer_resource),
            Need("trainers", cluster.trainers * training, 0.5 if shared else 1, cluster.trainer_resource),
            Need(
                "evaluators",
                int(evaluating and (device == "cpu" or cluster.evaluator_gpus)),
                1,
                cluster.trainer_resource,
            ),
        ]
        actors = sum(need.count for need in needs)
        threads = cluster.threads or threads_each(min(actors, cluster.window or actors) if training else actors)
        hardware = Hardware(device, cluster.dtype or ("float32" if device == "cpu" else "bfloat16"), threads)
        with reserve(needs, hardware, cluster.wait_seconds, folder / "logs") as seats:
            yield Layout(settings, **seats)
