"""New Python environments that link to our installed packages, which would take minutes to install again."""

import os
import re
import shutil
import subprocess
import sysconfig
import urllib.request
import venv
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from tests import runs, tiny

FOR_TRAINING = ("accelerate", "datasets", "deepspeed", "hydra-core", "omegaconf", "peft", "pyarrow", "ray", "wandb")
SCRIPT = """#!{python}
from {entry.module} import {entry.attr} as main
if __name__ == "__main__":
    raise SystemExit(main())
"""


def call(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def clone(folder):
    """What git would hand out, including changes that are not committed yet."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=tiny.ROOT).stdout.splitlines():
        if (tiny.ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tiny.ROOT / name, folder / name)
    return folder


def package_files(folder):
    files = [file for name in ("actors", "conf", "jobs", "pipeline") for file in (folder / name).rglob("*")]
    return {file.relative_to(folder) for file in files if file.is_file() and file.suffix != ".pyc"}


class Environment:
    """It lacks blockdraft, and the packages in `without`. Its pip has no index, and cannot write through the links."""

    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self.links = folder / "links"
        self.links.mkdir()
        (self.packages / "links.pth").write_text(str(self.links))
        taken = {"blockdraft", *without}
        for found in distributions():
            if (name := found.name.lower().replace("_", "-")) not in taken:
                taken.add(name)
                self._link(found)
        self.variables = {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # which pip reads as --no-build-isolation
        }

    def _link(self, distribution):
        for name in set(re.findall(r"^[^/,]+", distribution.read_text("RECORD") or "", re.MULTILINE)):
            if name not in ("..", "__pycache__") and not os.path.lexists(self.links / name):
                (self.links / name).symlink_to(distribution.locate_file(name))
        for entry in distribution.entry_points.select(group="console_scripts"):
            (self.bin / entry.name).write_text(SCRIPT.format(python=self.bin / "python", entry=entry))
            (self.bin / entry.name).chmod(0o755)

    def call(self, *command, cwd=None, **variables):
        return call(*command, cwd=cwd or self.bin, env=runs.user_environment(**{**self.variables, **variables}))

    def versions(self):
        found = distributions(path=[str(self.links), str(self.packages)])
        return {one.name: one.version for one in found}


def for_serving(folder, card, engine):
    """The engine without the trainer's packages, and then what the card says to install."""
    environment = Environment(folder / "venv", without=FOR_TRAINING)
    before = environment.versions()
    (command,) = re.findall(rf"run `(.+)` in a clone of blockdraft, in {engine}'s environment", card)
    environment.call("sh", "-c", command, cwd=clone(folder / "clone"))
    shutil.rmtree(folder / "clone")
    assert environment.versions().keys() - before.keys() == {"blockdraft"}
    modules = [name.removesuffix("-core") for name in FOR_TRAINING]
    found = f"from importlib.util import find_spec; print(*filter(find_spec, {modules}))"
    assert environment.call("python", "-c", found).stdout.split() == []
    return environment


def is_ready(address):
    with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=30):
        return True
