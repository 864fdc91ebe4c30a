"""Visit the arms' servers, so that none that goes wrong can cost the rest of the measurement."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actors.engines.trials import Trial, Visit
from actors.runtime.pool import Pool
from actors.server_worker import ServerWorker
from jobs.evaluation.timing import Visitor
from pipeline.decoding.requests import DecodeOptions
from pipeline.errors import UserError
from pipeline.serving.figures import Arm


@contextmanager
def server_visitor(
    start_pool: Callable[[], Pool[ServerWorker]], commands: dict[Arm, str], options: DecodeOptions
) -> Iterator[Visitor]:
    pool = start_pool()

    def visit(arm: Arm, trials: list[Trial]) -> Visit | str:
        nonlocal pool
        try:
            return pool.result(pool.submit(ServerWorker.time, commands[arm], trials, options))
        except UserError as error:  # the pool has given up on a server that hangs, or that takes its actor along
            pool.close()
            pool = start_pool()
            return str(error)

    try:
        yield visit
    finally:
        pool.close()
