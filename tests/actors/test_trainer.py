from datetime import timedelta

import ray

from actors.group import TrainerGroup
from actors.placement import Hardware, Need, reserve
from actors.trainer import Trainer, TrainerSetup
from pipeline.drafters.start import Start
from tests import tiny


class Inspected(Trainer):
    def timeouts(self):
        from torch.distributed import distributed_c10d

        group = self._engine.optimizer.dp_process_group
        return group._get_backend(tiny.CPU).options._timeout, distributed_c10d._get_default_timeout("nccl")


def test_the_timeout_reaches_the_group_that_deepspeed_reduces_in(cluster, tmp_path):
    setup = TrainerSetup(Start(tiny.make_config(), tiny.spec(), 0), (0.9, 0.95), 0.0, 1.0)
    with (
        reserve([Need("trainers", 1, 0)], Hardware("cpu", "bfloat16", 1), 20) as seats,
        TrainerGroup(seats["trainers"], 4321, Inspected, setup) as trainers,
    ):
        trainers.join(tmp_path, None, ray.wait)
        assert trainers.on_each("timeouts", ray.wait, lambda rank: ()) == [(timedelta(seconds=4321),) * 2]
