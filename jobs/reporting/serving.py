"""The commands to offer once some have been timed, and what a server then refuses."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from actors.engines.refused import REFUSED_OPTIONS
from actors.engines.registry import GGUF_SERVER, SERVERS, serve_commands
from jobs.reporting.console import counted
from pipeline.data.reading.tally import Tally
from pipeline.serving.figures import Arm, Measurement
from pipeline.serving.pair import Pair


@dataclass(frozen=True)
class Offer:
    label: str
    command: str
    remark: str


@dataclass(frozen=True)
class LoggedRequests:
    """The fields are the keys of `logged_requests` in a run's summary.json."""

    count: int = 0
    options: dict[str, int] = field(default_factory=dict)  # how many set each option that an engine may refuse

    @classmethod
    def of(cls, tallies: Iterable[Tally]) -> "LoggedRequests":
        count, options = 0, Counter[str]()
        for tally in tallies:
            count += tally.requests
            options.update(tally.options)
        return cls(count, dict(options))


def for_folder(measured: Measurement, pair: Pair, draft: str) -> Measurement:
    """Write the timed commands again, for this pair in `draft`. Only the one that was timed knows another drafter.

    A pair that does not load the target as its run did has no budget, and its commands were never timed. Nor were
    those for llama.cpp, in a folder without the GGUF files.
    """

    def written(arm: Arm | None, timed: str | None) -> str | None:
        if pair.budget is None or (measured.timed_with == GGUF_SERVER.name and pair.target_gguf is None):
            return None
        if arm is None or timed is None or arm.kind == "other":
            return timed
        own = replace(arm, draft=draft) if arm.kind == "drafter" else arm
        return SERVERS[str(measured.timed_with)].command(pair, own)

    tried = [replace(one, command=written(one.arm, one.command)) for one in measured.tried]
    return replace(measured, command=written(measured.winner, measured.command), tried=tried)


def chosen_offer(measured: Measurement | None, pair: Pair) -> Offer | None:
    """Return the command that goes with the verdict, if a server was timed."""
    if measured is None or measured.winner is None or measured.command is None:
        return None
    server, arm = SERVERS[str(measured.timed_with)], measured.winner
    label = f"The command to run, which is {server.title} with {arm.title.replace(' with ', ' and ')}"
    return Offer(label, measured.command, server.remark(pair) if arm.kind == "drafter" else "")


def drafter_offers(measured: Measurement | None, pair: Pair, draft: str) -> dict[str, Offer]:
    """Return each engine's command for our drafter, by its title. The timed engine's is the best that was timed."""
    commands = serve_commands(pair, draft)
    if measured is not None and measured.speed:
        for one in measured.tried:
            is_best = one.loads[0].tokens_per_second == measured.speed[0].tokens_per_second
            if one.command and one.arm.kind == "drafter" and is_best:
                commands[SERVERS[str(measured.timed_with)].title] = one.command
    servers = [server for server in SERVERS.values() if server.title in commands]
    return {one.title: Offer(one.title, commands[one.title], one.remark(pair)) for one in servers}


def refused_options(pair: Pair, logged: LoggedRequests, only: str | None = None) -> list[str]:
    """Return a paragraph for each engine that serves the pair, or for the one with this title."""
    paragraphs = []
    for server in SERVERS.values():
        names = REFUSED_OPTIONS.get(server.name)
        if names and only in (None, server.title) and not server.refusal(pair):
            text = f"With a drafter or lookup, {server.title} refuses a request that sets {' or '.join(names)}."
            if logged.count:
                counts = " and ".join(f"{name} is set in {logged.options.get(name, 0):,}" for name in names)
                text += f" Of the {counted(logged.count, 'logged request')} in the data, {counts}."
            paragraphs.append(text)
    return paragraphs
