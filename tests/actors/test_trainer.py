import sys
from datetime import timedelta

import pytest

from actors.runtime.actor import Actor
from actors.runtime.group import Group
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest
from actors.trainer import Trainer, TrainerSetup
from pipeline.training.initialisation import Initialisation
from tests import tiny


class Inspected(Trainer):
    def timeouts(self):
        from torch.distributed import distributed_c10d

        group = self._optimizer._engine.optimizer.dp_process_group
        return group._get_backend(tiny.CPU).options._timeout, distributed_c10d._get_default_timeout("nccl")

    def imported(self):
        return {name for name in sys.modules if name.startswith(("transformers.models", "hydra", "datasets"))}


@pytest.mark.system
def test_the_timeout_reaches_deepspeeds_group_and_a_trainer_loads_no_model_code(cluster, tmp_path):
    setup = TrainerSetup(Initialisation(tiny.make_config(), tiny.spec(), 0), (0.9, 0.95), 0.0, 1.0)
    with (
        reserve([ResourceRequest("trainers", 1, 0)], Hardware("cpu", "bfloat16", 1), 20) as placements,
        Group([Actor(placements["trainers"][0], Inspected, setup, 0, 1)], 300) as trainers,
    ):
        trainers.on_each(Trainer.join, tmp_path / "meeting", 4321, None)
        assert trainers.on_each(Inspected.timeouts) == [(timedelta(seconds=4321),) * 2]
        assert trainers.on_each(Inspected.imported) == [set()]
