"""Look at a node's GPUs, and refuse those that cannot be used before any actor meets that as a traceback."""

import ctypes
import os
import shutil
import socket
from dataclasses import dataclass

import torch

from actors.runtime.hardware import Hardware
from pipeline.errors import UserError, first_line, require

FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes
    capability: tuple[int, int]
    multiprocessors: int


def visible_gpus() -> list[Gpu]:
    """List the GPUs without taking any of their memory."""
    check_driver()
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Gpu(one.name, one.total_memory, (one.major, one.minor), one.multi_processor_count) for one in found]


def check_bf16(gpus: list[Gpu], dtype: str) -> None:
    for gpu in gpus:
        require(
            dtype == "float32" or gpu.capability >= FIRST_WITH_BF16,
            f"The {gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}, and bf16 needs 8.0. "
            "Use a newer GPU, or try cluster.dtype=float32 target.engine=transformers, or set cluster.device=cpu.",
        )


def check_driver() -> None:
    """Refuse an NVIDIA driver that is too old for torch. No driver at all, or a torch without CUDA, passes."""
    offered = _drivers_cuda()
    if offered is None or torch.version.cuda is None:
        return
    needed = int(torch.version.cuda.partition(".")[0])
    release = f" (release {FIRST_DRIVERS[needed]} or later)" if needed in FIRST_DRIVERS else ""
    require(
        offered >= needed,
        f"torch on {socket.gethostname()} is built for CUDA {needed}, and the NVIDIA driver there runs CUDA {offered} "
        f"at most. Install a driver for CUDA {needed}{release}, or builds of torch and the engine for CUDA {offered}. "
        "To do without the GPUs, set cluster.device=cpu.",
    )


def _drivers_cuda() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def check_compiler() -> None:
    """Refuse a machine without a C compiler in the places where Triton looks for one."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    require(
        any(map(shutil.which, names)),
        f"{socket.gethostname()} has no C compiler ({' or '.join(names)}), which Triton needs to launch its kernels. "
        "Install one, as with apt-get install build-essential, or name it in CC.",
    )


class NodeCheck:
    """An actor that checks a node's GPU before the job's real actors start there."""

    def __init__(self, hardware: Hardware) -> None:
        """Unlike other actors, it does not call `hardware.claim`, and so keeps no log."""
        self._dtype = hardware.dtype

    def run(self, uses_triton: bool) -> None:
        check_driver()
        if uses_triton:
            check_compiler()
        try:
            torch.zeros(1, device="cuda")
        except Exception as error:  # torch raises AssertionError if it is built without CUDA
            raise UserError(
                f"torch cannot use a GPU on {socket.gethostname()} ({first_line(error)}). "
                "Check nvidia-smi and the build of torch there, or set cluster.device=cpu."
            ) from error
        check_bf16(visible_gpus(), self._dtype)

    def close(self) -> None:
        """Do nothing: the GPU is freed with the process."""
