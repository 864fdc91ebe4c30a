"""What an actor's checks find at its start reaches the driver once, even if the first actor dies meanwhile."""

import os

import pytest

from actors.runtime.actor import Actor
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import ResourceRequest

pytestmark = pytest.mark.system


def test_a_check_outlives_its_first_actor_and_its_finding_is_kept(cluster, tmp_path):
    class Unlucky:
        def __init__(self, hardware):
            pass

        def check(self):
            if not (tmp_path / "tried").exists():
                (tmp_path / "tried").touch()
                os._exit(1)
            return "A tap was not compared."

        def close(self):
            pass

    warnings = []
    with (
        reserve([ResourceRequest("capturers", 1, 0)], Hardware("cpu", "float32", 1), 20) as placements,
        Pool(
            placements["capturers"], Supervision(300, 1, warnings.append), lambda place: Actor(place, Unlucky)
        ) as pool,
    ):
        (call,) = pool.on_every_start(Unlucky.check)
        assert pool.finding(Unlucky.check) == "A tap was not compared."
    assert call.done
    assert warnings[1:] == ["A tap was not compared."]
