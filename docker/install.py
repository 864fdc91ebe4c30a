"""Add blockdraft to SGLang's image, and leave the image's torch and CUDA packages as they are.

The image has another NCCL than its torch pins. A plain `pip install` would put torch's back, and a constraint on it
cannot be resolved. So pip only plans, and what it would do for torch alone is taken out of the plan.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

CLONE = Path(__file__).resolve().parents[1]
PINNED_BY_SGLANG = ("apache-tvm-ffi", "tokenizers", "torch", "transformers", "xgrammar")


def pip_install(scratch: Path, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--cache-dir", scratch / "cache", *arguments], check=True)


def planned(scratch: Path, wanted: str | Path) -> dict[str, str]:
    """Return the packages that pip would add or replace, with their versions."""
    pins, report = scratch / "pins.txt", scratch / "report.json"
    pins.write_text("".join(f"{name}=={version(name)}\n" for name in PINNED_BY_SGLANG))
    pip_install(scratch, "--quiet", "--dry-run", "--constraint", pins, "--report", report, wanted)
    packages = json.loads(report.read_bytes())["install"]
    return {package["metadata"]["name"]: package["metadata"]["version"] for package in packages}


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    left_out = {"blockdraft", *planned(scratch, "torch")}
    needed = [f"{name}=={number}" for name, number in planned(scratch, CLONE).items() if name not in left_out]
    pip_install(scratch, "--no-deps", *needed, "--editable", CLONE)  # Compose mounts the user's clone over this copy

# FlashInfer makes links among its own kernels as it runs, and jobs do not run as root.
for kernels in Path(sysconfig.get_path("purelib")).glob("flashinfer_cubin/cubins/**/"):
    kernels.chmod(0o777)
