"""A trainer's fault is told with its cause. The errors are worded as torch words NCCL's, which cannot fail on a CPU."""

import os
import sys

import pytest

from actors.runtime.actor import Actor
from actors.runtime.faults import Fault
from actors.runtime.group import Group
from actors.runtime.hardware import Hardware
from actors.runtime.logs import Log
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest

pytestmark = pytest.mark.system
NCCL_ERROR = """\
NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled system error, NCCL version 2.27.5
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888), error: No space left on device (28)
Exception raised from create at /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x80"""


class Rank:
    def __init__(self, hardware, rank):
        hardware.claim()
        self._rank = rank

    def is_up(self):
        return True

    def raise_error(self):
        if self._rank == 1:
            raise RuntimeError(NCCL_ERROR)

    def abort(self):
        """NCCL's watchdog ends the process, and its peers then raise an error that says nothing of why."""
        if self._rank == 0:
            raise RuntimeError("Connection closed by peer")
        print(f"terminate called after throwing 'c10::DistBackendError'\n  what():  {NCCL_ERROR}", file=sys.stderr)
        sys.stderr.flush()
        os._exit(134)


@pytest.mark.parametrize("failure", [Rank.raise_error, Rank.abort])
def test_the_fault_has_nccls_own_words_and_names_the_failed_trainers_log(failure, cluster, tmp_path):
    def new_log(name):
        return Log(tmp_path / f"{name}.log")

    with (
        reserve([ResourceRequest("trainers", 2, 0)], Hardware("cpu", "float32", 1), 20, new_log) as placements,
        Group([Actor(place, Rank, rank) for rank, place in enumerate(placements["trainers"])], 300) as trainers,
    ):
        trainers.on_each(Rank.is_up)
        with pytest.raises(Fault, match=r"^trainer 1 failed: .*/dev/shm/nccl-a1 .*No space left") as raised:
            trainers.on_each(failure)
    log = placements["trainers"][1].hardware.log.file
    assert str(raised.value).endswith(f"Its log is {log}")
    assert "frame #0" not in str(raised.value)
    assert "frame #0" in log.read_text()
