"""A measurement in words and tables, which the console, the report and the card share."""

from dataclasses import dataclass

from actors.engines.registry import SERVERS
from jobs.config.schema import LOOKUP
from jobs.reporting.console import counted
from pipeline.decoding.statistics import FEWEST_PROMPTS
from pipeline.serving.figures import ARM_TITLES, Acceptance, Interval, Measurement
from pipeline.serving.origin import Origin

TOO_FEW = "too few prompts to say"


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


@dataclass(frozen=True)
class Table:
    heads: list[Cell]
    rows: list[list[Cell]]

    def __bool__(self) -> bool:
        return bool(self.rows)

    def without(self, head: Cell) -> "Table":
        place = self.heads.index(head)
        heads, *rows = (line[:place] + line[place + 1 :] for line in (self.heads, *self.rows))
        return Table(heads, rows)


GAIN = Cell("Against the fastest rival", "95% interval")


def span(interval: Interval, sign: str = "") -> str:
    return f"{interval[0]:{sign}.2f} to {interval[1]:{sign}.2f}" if interval else TOO_FEW


def accepted_length(figures: Acceptance) -> str:
    return f"{figures.accept_length:.2f} on {accepted_on(figures)}"


def accepted_on(figures: Acceptance) -> str:
    """Say how many prompts were measured, with the interval if they are enough. Releases stored one for any two."""
    interval = figures.accept_length_interval if figures.prompts >= FEWEST_PROMPTS else None
    return f"{counted(figures.prompts, 'prompt')} (95% interval: {span(interval)})"


def trained_on(measured: Measurement) -> str:
    count = measured.prompts_trained_on
    return f"The drafter was trained on {count} of these prompts. Expect less on new ones." if count else ""


def loads_table(measured: Measurement) -> Table:
    """Tabulate the speed at each load. An earlier release's figures have no rival, and so give no rows."""
    heads = [
        Cell("Requests at once"),
        Cell("Speed-up", "95% interval"),
        GAIN,
        Cell("Tokens/s", "plain"),
        Cell("First token", "plain"),
        Cell("p95 of a request", "plain"),
    ]
    rows = [
        [
            Cell(f"{one.concurrency:,}"),
            Cell(f"{one.speedup:.2f}", span(one.speedup_interval)),
            Cell(f"{one.gain:.2f} times {one.rival}", span(one.gain_interval)),
            Cell(_pace(one.tokens_per_second), _pace(one.plain_tokens_per_second)),
            Cell(_seconds(one.first_token_seconds), _seconds(one.plain_first_token_seconds)),
            Cell(_seconds(one.p95_seconds), _seconds(one.plain_p95_seconds)),
        ]
        for one in measured.speed
        if one.gain is not None
    ]
    return Table(heads, rows)


def tried_table(measured: Measurement) -> Table:
    heads = [Cell("Way to decode"), Cell("Speed-up", "95% interval")]
    rows = []
    for one in sorted(measured.tried, key=lambda one: -one.speedup):
        interval = "" if one.arm.kind == "plain" else span(one.speedup_interval)
        rows.append(
            [Cell(one.arm.title, "chosen" * (one.arm == measured.winner)), Cell(f"{one.speedup:.2f}", interval)]
        )
    return Table(heads, rows)


def arms_table(measured: Measurement) -> Table:
    """Every arm at every load."""
    heads = [Cell("Way to decode"), Cell("Requests at once"), Cell("Speed-up", "95% interval")]
    heads += map(Cell, ("Tokens/s", "First token", "p95 of a request", "Tokens of cache"))
    rows = [
        [
            Cell(one.arm.title),
            Cell(f"{load.concurrency:,}"),
            Cell(f"{load.speedup:.2f}", "" if one.arm.kind == "plain" else span(load.speedup_interval)),
            Cell(_pace(load.tokens_per_second)),
            Cell(_seconds(load.first_token_seconds)),
            Cell(_seconds(load.p95_seconds)),
            Cell(f"{one.cache_tokens:,}" if one.cache_tokens else "-"),
        ]
        for one in measured.tried
        for load in one.loads
    ]
    return Table(heads, rows)


def against_table(measured: Measurement, names_drafters: bool = True) -> Table:
    heads = [Cell("Against"), Cell("Its accepted length"), Cell("Ours less theirs", "95% interval"), Cell("Ours is")]
    rows = [
        [
            Cell(one.name if names_drafters or one.name == LOOKUP else ARM_TITLES["other"]),
            Cell(f"{one.accept_length:.2f}"),
            Cell(f"{one.difference:+.2f}", span(one.difference_interval, "+")),
            Cell(one.verdict),
        ]
        for one in measured.against
    ]
    return Table(heads, rows)


def context_table(measured: Measurement) -> Table:
    lookup = Cell("Lookup's")
    heads = [Cell("Prompt's tokens"), Cell("Prompts"), Cell("Accepted length", "95% interval"), lookup]
    rows = [
        [
            Cell(f"{one['from']:,} to {one['to']:,}"),
            Cell(f"{one['prompts']:,}"),
            Cell(f"{one['accept_length']:.2f}", span(one["accept_length_interval"])),
            Cell(f"{one['lookup_accept_length'] or 0:.2f}"),
        ]
        for one in measured.by_context
    ]
    table = Table(heads, rows)
    return table if any(one["lookup_accept_length"] for one in measured.by_context) else table.without(lookup)


def past_training(measured: Measurement | None, origin: Origin) -> str:
    """Say what is longer than anything that the drafter was trained on, where that length is known."""
    longer = []
    if measured and measured.prompts_past_training:
        longer.append(f"{measured.prompts_past_training:,} of the measured prompts (up to {measured.longest_prompt:,})")
    if origin.too_long_records:
        longer.append(f"{counted(origin.too_long_records, 'record')} of its data, left out or cut as too long")
    if not (longer and origin.longest_trained):
        return ""
    return (
        f"The drafter was trained on nothing longer than {origin.longest_trained:,} tokens. Longer than that: "
        f"{', and '.join(longer)}. It may accept less there, so train it on samples as long as your traffic."
    )


def cache_lost(measured: Measurement) -> str:
    share = measured.cache_lost
    if share is None:
        return ""
    if round(100 * share) <= 0:
        return "The server's cache holds no fewer tokens with the drafter."
    return f"With the drafter, the server's cache holds {share:.0%} fewer tokens."


def conditions(measured: Measurement) -> str:
    """Say when, where and with what it was measured. An earlier release did not note that."""
    if measured.date is None:
        return ""
    versions = " and ".join(f"{name} {version}" for name, version in measured.versions.items())
    server = SERVERS.get(str(measured.timed_with))
    timed = f"{server.title}'s server" if server else "blockdraft's own decoder"
    return (
        f"Measured on {measured.date}, on {measured.hardware}, in {measured.dtype} "
        f"at temperature {measured.temperature:g}, with {versions}."
    ) + (f" The speeds are those of {timed}." if measured.timed_with else "")


def _pace(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{int(tokens_per_second < 100)}f}"


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
