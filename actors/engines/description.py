"""What is known of an engine without starting it. `--help` reads descriptions, so they import nothing heavy."""

from __future__ import annotations

import importlib.metadata
import os
import sysconfig
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version

from actors.engines.budget import Budget, Demand, decoder_budget
from pipeline.errors import require

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.serving.figures import Arm
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec


def program_path() -> str:
    """Return the PATH on which a server's command is looked up."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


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
    untried_drafters: tuple[str, ...] = ()  # that no test of ours has run there
    reads_smaller_vocabulary = False
    part_separator = "\n"  # between a message's text parts, unless the chat template loops over them

    # How we time its server, if we do.
    server: str | None = None  # its `Server`, as module:class

    # How it runs the target for us, if it does.
    runner: str | None = None  # its `Engine`, as module:class
    distributions: tuple[str, ...] = ()  # the first is its makers' own
    tested_version: str
    # The options with which its GPUs take whole experts, and whole requests, in place of a slice of each.
    expert_options: tuple[str, ...] = ()
    request_options: tuple[str, ...] = ()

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

    def budget(self, demand: Demand) -> Budget:
        """Share a GPU's memory out. A plan prices with this, and an engine is started with its arguments."""
        return decoder_budget(demand, demand.weight_bytes)

    def uneven_split(
        self, target: TargetSpec, drafter: DrafterConfig | None, ways: int, options: dict[str, Any]
    ) -> str | None:
        """Say why the target, or the drafter that is served with it, cannot be spread over so many GPUs."""
        from pipeline.target.splitting import SplitPart

        if any(map(options.get, self.request_options)):
            return None
        keeps_experts = any(map(options.get, self.expert_options))
        parts = [("target", part) for part in target.split_parts if not (part.of_experts and keeps_experts)]
        if drafter is not None:
            parts += [
                ("drafter", SplitPart("attention heads", drafter.num_attention_heads)),
                ("drafter", SplitPart("key and value heads", drafter.num_key_value_heads, may_repeat=True)),
                ("drafter", SplitPart("channels in an MLP", drafter.intermediate_size)),
            ]
        for owner, part in parts:
            if not part.splits(ways):
                even = [count for count in range(1, max(9, ways)) if all(one.splits(count) for _, one in parts)]
                return (
                    f"target.tensor_parallel is {ways}, and the {owner}'s {part} cannot be shared evenly between "
                    f"{ways} GPUs. Set it to {' or '.join(map(str, even))}."
                )
        return None

    def launch(self, pair: Pair, draft: str) -> Launch:
        """Say how to serve the pair. `draft` is a folder's absolute path, or a Hub id."""
        raise NotImplementedError

    def command(self, pair: Pair, arm: Arm) -> str:
        """Return the command that serves the target in this way. For an arm with a drafter, that is the pair's."""
        raise NotImplementedError

    def base_arguments(self, device: str, dtype: str, requests: int) -> dict[str, Any]:
        """Return the options that make a server compute as we do, and run so many requests at once."""
        return {}

    def free_arms(self, target: TargetSpec, proposals: int) -> list[Arm]:
        """Return the ways to speculate that we time beside a drafter, and that need no training."""
        return []

    def fewer_proposals(self, config: DrafterConfig) -> bool:
        """Whether it can serve this drafter with fewer proposals than it was trained for."""
        return False

    def remark(self, pair: Pair) -> str:
        """Return what a user should know before running the launch command."""
        return ""

    @property
    def how_to_add_our_models(self) -> str:
        return (
            "This pair needs blockdraft's model code. First run `pip install --no-deps .` in a clone of blockdraft, "
            f"in {self.title}'s environment. That installs nothing else."
        )

    def planned_drafter(self, target: TargetSpec) -> dict[str, Any]:
        """Return the settings of the drafter that a plan chooses."""
        return {"drafter.kind": self.best_drafter}

    def installed_version(self) -> str:
        """Empty where it is not installed."""
        found = (one for name in self.distributions for one in importlib.metadata.distributions(name=name))
        return next((one.version for one in found), "")

    def check_flags(self, options: dict[str, Any]) -> None:
        """Refuse options that the installed server lacks, if it can list its own. Run where it is installed."""

    def check_installation(self, for_capture: bool) -> str | None:
        """Refuse an engine that is absent or too old, and return a warning about a newer one."""
        if not self.distributions:
            return None
        version = self.installed_version()
        install = f"pip install {self.distributions[0]}=={self.tested_version}"
        require(version, f"{self.title} is not installed. Run {install}, or set target.engine=transformers.")
        installed, tested = Version(Version(version).public), Version(self.tested_version)
        found = f"{self.title} {version} is installed, and blockdraft is tested with {self.tested_version}."
        switch = f"BLOCKDRAFT_ALLOW_UNTESTED_{self.name.upper()}"
        if os.environ.get(switch) or installed == tested:
            return None
        require(installed > tested, f"{found} Run {install}, or set {switch}=1 to try this older one.")
        return f"{found} Its captures must still pass the start-up check. If it fails you, run {install}."

    def knows(self, target: TargetSpec) -> bool:
        """Whether `check_target` has found the engine's class for this target, and so can be relied on."""
        return False

    def check_target(self, target: TargetSpec, drafter: DrafterConfig | None) -> None:
        """Refuse, without loading anything, a target that the engine cannot run, or cannot tap for this drafter."""
