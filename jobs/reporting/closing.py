"""What a command says when it is done."""

import textwrap
from pathlib import Path

from actors.engines.registry import refusals, remarks, serve_commands, sizing
from jobs.reporting.advice import load_advice
from jobs.reporting.card import CARD
from jobs.reporting.console import counted, say, warn
from pipeline.serving.figures import Acceptance, Measurement, Speed
from pipeline.serving.pair import Pair


def show_measurement(measured: Measurement) -> None:
    if len(measured.sets) > 1:
        for name, figures in measured.sets.items():
            say(f"Accepted length on {name}: {_length(figures)}")
    say(f"Accepted length: {_length(measured)}")
    if measured.prompts_trained_on:
        say(f"The drafter was trained on {measured.prompts_trained_on} of these prompts. Expect less on new ones.")
    say("Acceptance by position: " + " ".join(f"{share:.0%}" for share in measured.acceptance_by_position))
    if measured.identical_prompts is not None:
        say(f"Output identical to plain decoding: {measured.identical_prompts} of {measured.prompts} prompts")
    batched = measured.batched
    speeds: dict[str, Speed] = {"one prompt at a time": measured}
    if batched.batch_size > 1 or not measured.speedup:
        speeds[f"in batches of {batched.batch_size}"] = batched
    for how, speed in speeds.items():
        if speed.speedup:
            say(
                f"Speed {how}: {speed.tokens_per_second:.0f} tokens/s, {speed.speedup:.2f} times "
                f"plain decoding ({measured.engine} engine)"
            )
    if len(measured.speed) > 1:
        loads = ", ".join(f"{one.speedup:.2f} at {one.concurrency}" for one in measured.speed)
        say(f"Speed-up by the number of running requests: {loads}")
    if measured.speed or measured.loads_not_run:
        say(load_advice(measured))


def show_serving(pair: Pair, card: Path) -> None:
    folder = card.parent
    if card.name != CARD:
        warn(f"{folder / CARD} was edited, so it is kept. The new model card is {card.name}.")
    say(f"The drafter is in {folder}")
    for engine, command in serve_commands(pair, folder).items():
        say(f"Serve it with {engine}:\n{textwrap.indent(command, '  ')}")
        if remark := remarks(pair)[engine]:
            say(remark)
    if sized := sizing(pair):
        say(sized)
    for engine, reason in refusals(pair).items():
        say(f"Not with {engine}. {reason}")


def _length(figures: Acceptance) -> str:
    interval = figures.accept_length_interval
    spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}, " if interval else ""
    return f"{figures.accept_length:.2f} ({spread}{counted(figures.prompts, 'prompt')})"
