"""What is known of an engine without starting it. `--help` reads descriptions, so they import nothing heavy."""

from __future__ import annotations

import importlib.metadata
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version

from pipeline.errors import require

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec


@dataclass(frozen=True)
class Memory:
    share: float = 0.9  # the most that the weights and the cache take of a GPU
    tokens: int | None = None  # the most that the cache holds. Without this bound, it fills the share.


@dataclass(frozen=True)
class Launch:
    command: str  # for the user's shell, which may take several lines
    arguments: dict[str, Any] = field(default_factory=dict)  # with which we start it for the same drafter


class Description:
    name: str  # in `target.engine` and `plan.serve_with`
    title: str
    order = 100  # its place in lists

    # How it serves drafters, if it does.
    drafters: ClassVar[dict[str, str]] = {}  # the engine's own name for the method that computes each kind
    config_key = ""  # the attribute by which a drafter outside that table names its method
    best_drafter: str
    reads_smaller_vocabulary = False
    part_separator = "\n"  # between a message's text parts, unless the chat template loops over them

    # How it runs the target for us, if it does.
    runner: str | None = None  # its `Engine`, as module:class
    distributions: tuple[str, ...] = ()  # the first is its makers' own
    tested_version: str
    own_gpu = Memory()
    shared_gpu = Memory()  # beside a trainer

    @property
    def is_server(self) -> bool:
        """A serving engine takes options and several GPUs, and decodes by itself. Any other uses our decoder."""
        return bool(self.drafters)

    def method(self, config: DrafterConfig) -> str | None:
        """Return the method that computes this drafter. A drafter that builds on another inherits it."""
        for own in map(vars, type(config).__mro__):
            if self.config_key in own:
                return own[self.config_key]
            if own.get("kind") in self.drafters:
                return self.drafters[own["kind"]]
        return None

    def refusal(self, pair: Pair) -> str | None:
        """Say why the engine cannot decode with this drafter as it was trained, if it cannot."""
        return None if self.method(pair.config) else f"It does not know {pair.config.kind} drafters."

    def launch(self, pair: Pair, draft: str) -> Launch:
        """Say how to serve the pair. `draft` is a folder's absolute path, or a Hub id."""
        raise NotImplementedError

    def remark(self, pair: Pair) -> str:
        """Return what a user should know before running the launch command."""
        return ""

    def planned_drafter(self, target: TargetSpec, keeps_tokens: bool) -> dict[str, Any]:
        """Return the settings of the drafter that a plan chooses. Only DSpark is widely served with fewer tokens."""
        return {"drafter.kind": "dspark" if keeps_tokens else self.best_drafter}

    def check_installation(self, for_capture: bool) -> str | None:
        """Refuse an engine that is absent or too old, and return a warning about a newer one."""
        if not self.distributions:
            return None
        versions = [found.version for one in self.distributions for found in importlib.metadata.distributions(name=one)]
        install = f"pip install {self.distributions[0]}=={self.tested_version}"
        require(versions, f"{self.title} is not installed. Run {install}, or set target.engine=transformers.")
        installed, tested = Version(Version(versions[0]).public), Version(self.tested_version)
        found = f"{self.title} {versions[0]} is installed, and blockdraft is tested with {self.tested_version}."
        switch = f"BLOCKDRAFT_ALLOW_UNTESTED_{self.name.upper()}"
        if os.environ.get(switch) or installed == tested:
            return None
        require(installed > tested, f"{found} Run {install}, or set {switch}=1 to try this older one.")
        return f"{found} Its captures must still pass the start-up check. If it fails you, run {install}."

    def check_target(self, target: TargetSpec, drafter: DrafterConfig | None) -> None:
        """Refuse, without loading anything, a target that the engine cannot run, or cannot tap for this drafter."""
