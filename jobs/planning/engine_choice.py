"""Choose the engine that serves, the drafter, and the engine that runs the target, so that no later check refuses."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from actors.engines.description import Description
from actors.engines.registry import ENGINES, SERVERS
from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.config.values import is_among
from jobs.evaluation.gguf_arms import check_gguf_settings
from jobs.evaluation.setup import check_confidence_head, check_decode_settings
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.inputs.gguf import gguf_server
from jobs.inputs.target import check_engine_settings
from jobs.planning.choices import Choices
from jobs.resolving.drafter import choose_drafter
from jobs.training.checks import SMALLEST_FLEX_HEAD
from pipeline.drafters.derive import default_sizes
from pipeline.errors import UserError, require
from pipeline.serving.pair import Pair
from pipeline.target.config import TargetConfig
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import foresee_vocabulary


@dataclass(frozen=True)
class EngineChoice:
    chosen: Choices  # only keys that the user left open. With an obstacle, they serve to price the job.
    obstacle: str | None = None
    remarks: tuple[str, ...] = ()
    is_served: bool = True


def choose_engine(
    settings: Settings, given: Collection[str], target: TargetSpec, config: TargetConfig, folder: Path, on_gpus: bool
) -> EngineChoice:
    """`folder` has the target's config, and the index of its weights if there is one."""
    if settings.target.trust_remote_code:  # a plan never runs that code, and the job will
        target = replace(target, unknown_because=None)
    choice = _Chooser(settings, given, target, on_gpus).choose()
    try:
        foresee_vocabulary(target, config, folder)
    except UserError as error:
        return EngineChoice(choice.chosen, str(error))
    if target.unknown_because and "auto_map" in config.stored:
        remark = "The target ships its own code. If the engine asks for it, set target.trust_remote_code=true."
        return replace(choice, remarks=(*choice.remarks, remark))
    return choice


class _Chooser:
    def __init__(self, settings: Settings, given: Collection[str], target: TargetSpec, on_gpus: bool) -> None:
        self._settings = settings
        self._given = given
        self._target = target
        self._on_gpus = on_gpus

    def choose(self) -> EngineChoice:
        servers = self._servers()
        usual = next(self._drafters(servers[0]))
        self._pair(usual)  # a mistake in the drafter's settings is no obstacle, but an error
        reasons: dict[str, str] = {}  # the first of each server
        for server in servers:
            for drafter in self._drafters(server):
                try:
                    pair = self._pair(drafter)
                    self._check_serves(server, pair)
                    engine = self._engine(server, pair)
                except UserError as error:
                    reasons.setdefault(server.name, str(error))
                    continue
                remarks = [
                    f"{why} So the plan is for {server.title}." for name, why in reasons.items() if name != server.name
                ]
                chosen = {**drafter, "target.engine": engine.name}
                if server.name != self._settings.plan.serve_with:
                    chosen["plan.serve_with"] = server.name
                return EngineChoice(self._open(chosen), None, (*remarks, *self._unchecked(server, engine, pair)))
        return self._unserved(servers[0], usual, " ".join(dict.fromkeys(reasons.values())))

    def _unserved(self, server: Description, drafter: Choices, reasons: str) -> EngineChoice:
        """Whoever trains in Transformers, and names no server, may want no more than to measure."""
        engine = self._engines(server)[0]
        chosen = self._open({**drafter, "target.engine": engine.name})
        if engine.is_server or "plan.serve_with" in self._given:
            return EngineChoice(chosen, reasons)
        try:
            self._engine(server, self._pair(drafter))
        except UserError as error:
            return EngineChoice(chosen, str(error))
        remark = f"The drafter can be trained and measured, but not served. {reasons}"
        return EngineChoice(chosen, None, (remark,), is_served=False)

    def _servers(self) -> list[Description]:
        wanted = SERVERS[self._settings.plan.serve_with]
        if "plan.serve_with" in self._given:
            return [wanted]
        if self._settings.target.engine in SERVERS:
            return [SERVERS[self._settings.target.engine]]
        return [wanted, *(one for one in SERVERS.values() if one.runner and one is not wanted)]

    def _drafters(self, server: Description) -> Iterator[Choices]:
        """Yield the server's best, and then its others: first those that have run there."""
        if self._settings.train.init_from is not None:
            yield {}
            return
        best = server.planned_drafter(self._target)
        if self._on_gpus and default_sizes(self._target)["head_dim"] < SMALLEST_FLEX_HEAD:
            best["drafter.head_dim"] = SMALLEST_FLEX_HEAD
        yield self._open(best)
        for kind in sorted(server.drafters, key=lambda kind: kind in server.untried_drafters):
            yield self._open({**best, "drafter.kind": kind})

    def _engines(self, server: Description) -> list[Description]:
        if "target.engine" in self._given or not self._on_gpus:
            return [ENGINES[self._settings.target.engine]]
        return sorted(ENGINES.values(), key=lambda one: (one is not server, not one.is_server))

    def _engine(self, server: Description, pair: Pair) -> Description:
        """Return the first that can run the job, or else raise the reason of the first."""
        errors = []
        for engine in self._engines(server):
            try:
                self._check_runs(engine, pair)
            except UserError as error:
                errors.append(error)
            else:
                return engine
        raise errors[0]

    def _check_serves(self, server: Description, pair: Pair) -> None:
        self._check_taps(server, pair)
        reason = server.refusal(pair)
        require(reason is None, f"{server.title} would not serve this drafter. {reason}")

    def _check_runs(self, engine: Description, pair: Pair) -> None:
        settings = self._settings
        self._check_taps(engine, pair)
        check_engine_settings(replace(settings.target, engine=engine.name))
        check_draft_vocabulary(pair.draft_vocabulary, pair.config, self._target)
        if settings.eval.prompts and gguf_server(settings):
            check_gguf_settings(settings)
            check_confidence_head(settings.decode, pair.config)
        elif settings.eval.prompts:
            check_decode_settings(settings.decode, engine.name, pair)

    def _check_taps(self, engine: Description, pair: Pair) -> None:
        target = self._target
        engine.check_target(target, pair.config)
        is_named = "target.engine" in self._given and self._settings.target.engine == engine.name
        require(
            engine.knows(target) or is_named or not (engine.is_server and engine.runner and target.architecture),
            f"{engine.title} has no {target.architecture} that is known to tap its layers. "
            f"To try it all the same, set target.engine={engine.name}.",
        )

    def _unchecked(self, server: Description, engine: Description, pair: Pair) -> Iterator[str]:
        if pair.config.kind in server.untried_drafters:
            yield f"A {pair.config.kind} drafter has never been run on {server.title}: we have only read its source."
        for one in dict.fromkeys((server, engine)):
            if one.is_server and not one.knows(self._target):
                yield f"Whether {one.title} can tap this target was not checked. Its first start will show."
        if gguf_server(self._settings):
            yield (
                "The build needs llama-server, and target.gguf unless the target is a plain Llama or Qwen. "
                "It checks both before its first answer."
            )
        if self._on_gpus and not engine.is_server and "target.engine" not in self._given:
            yield f"No serving engine can run this job, so the target runs in {engine.title}, which is far slower."

    def _pair(self, drafter: Choices) -> Pair:
        config = choose_drafter(with_values(self._settings, drafter), self._target)
        return Pair.of_target(config, self._target, self._settings.export.draft_vocabulary)

    def _open(self, wanted: Choices) -> Choices:
        closed = [*self._given, *(() if self._on_gpus else ["target.engine"])]
        return {key: value for key, value in wanted.items() if not is_among(key, closed)}
