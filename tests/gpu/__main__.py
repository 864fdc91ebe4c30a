"""`make test-gpu`: rehearse the GPU's path in parts, and add what each check finds to one report.

torch, triton, transformers, peft and pytest are enough: a part that needs more says so and is skipped. The report lies
in `$OUT`, or else outputs/test-gpu, and a later run replaces only its own parts. Its figures are:

    errors                    ours against a reference in fp32, that reference's own in bf16, and the bar
    step_seconds              the median forward and backward pass of a full micro-batch
    update_seconds            the same for clipping and AdamW
    tflops, mfu               the operations that the pass needs over its time, and that over the card's published rate
    recompiles                graphs that were compiled after the second step
    peak_memory_gb            the most that torch allocated, with Adam's state and without the target
"""

import argparse
import os
import platform
import signal
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from tests.gpu.report import FINE, Report, summary
from tests.gpu.runner import run_part

# The most telling come first. Each is a file of tests beside this one.
PARTS = ("attention", "head", "train", "layers", "job", "resume", "targets", "drafters", "bench", "sglang", "vllm")
PACKAGES = ("torch", "triton", "transformers", "ray", "deepspeed", "sglang", "vllm")
SECONDS = 540  # so that one part, with the start and the table, ends within 10 minutes


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def machine(device):
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        **{package: installed(package) for package in PACKAGES},
    }


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu")
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--limit", type=float, default=SECONDS)
    given = parser.parse_args()
    parts = " ".join(given.parts).replace(",", " ").split() or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        sys.exit(f"There is no part '{unknown[0]}'. Choose PARTS from: {' '.join(PARTS)}.")
    if given.device not in ("cuda", "cpu"):
        sys.exit(f"DEVICE is '{given.device}'. Set it to cuda or cpu.")
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make test-gpu DEVICE=cpu` runs the same checks at a tiny shape on the CPU.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    os.environ["REHEARSAL_DEVICE"] = given.device
    if given.device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    file = Path(os.environ.get("OUT") or "outputs/test-gpu").resolve() / f"rehearsal-{given.device}.json"
    here = machine(given.device)
    print(", ".join(f"{name} {value}" for name, value in here.items() if value))
    print(f"The report is {file}, with each part's log beside it.", flush=True)
    failed = []
    for part in parts:
        report = Report(file, part)
        report.begin(here)
        run_part(Path(__file__).with_name(f"test_{part}.py"), report, given.limit)
        print(summary(report), flush=True)
        if any(check["outcome"] not in FINE for check in report.checks().values()):
            failed.append(part)
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped. The report has every check that ended.")
