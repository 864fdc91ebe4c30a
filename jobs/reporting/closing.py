"""What a command says when it is done."""

import textwrap
from pathlib import Path
from typing import Any

from jobs.reporting.advice import load_advice
from jobs.reporting.console import say, warn
from pipeline.serving.card import CARD
from pipeline.serving.commands import refusals, serve_commands
from pipeline.serving.pair import Pair


def show_measurement(summary: dict[str, Any]) -> None:
    if len(summary["sets"]) > 1:
        for name, figures in summary["sets"].items():
            say(f"Accepted length on {name}: {_length(figures)}")
    say(f"Accepted length: {_length(summary)}")
    if summary["prompts_trained_on"]:
        say(f"The drafter was trained on {summary['prompts_trained_on']} of these prompts. Expect less on new ones.")
    say("Acceptance by position: " + " ".join(f"{share:.0%}" for share in summary["acceptance_by_position"]))
    if summary["identical_prompts"] is not None:
        say(f"Output identical to plain decoding: {summary['identical_prompts']} of {summary['prompts']} prompts")
    batched = summary["batched"]
    speeds = {"one prompt at a time": summary}
    if batched["batch_size"] > 1 or not summary["speedup"]:
        speeds[f"in batches of {batched['batch_size']}"] = batched
    for how, speed in speeds.items():
        if speed["speedup"]:
            say(
                f"Speed {how}: {speed['tokens_per_second']:.0f} tokens/s, {speed['speedup']:.2f} times "
                f"plain decoding ({summary['engine']} engine)"
            )
    if len(summary["speed"]) > 1:
        loads = ", ".join(f"{one['speedup']:.2f} at {one['concurrency']}" for one in summary["speed"])
        say(f"Speed-up by the number of running requests: {loads}")
    if summary["speed"]:
        say(load_advice(summary))


def show_serving(pair: Pair, card: Path) -> None:
    folder = card.parent
    if card.name != CARD:
        warn(f"{folder / CARD} was edited, so it is kept. The new model card is {card.name}.")
    say(f"The drafter is in {folder}")
    for engine, command in serve_commands(pair, folder).items():
        say(f"Serve it with {engine}:\n{textwrap.indent(command, '  ')}")
    for engine, reason in refusals(pair).items():
        say(f"Not with {engine}. {reason}")


def _length(figures: dict[str, Any]) -> str:
    details = ["1 prompt" if figures["prompts"] == 1 else f"{figures['prompts']} prompts"]
    if figures["accept_length_interval"]:
        low, high = figures["accept_length_interval"]
        details.insert(0, f"95% interval {low:.2f} to {high:.2f}")
    return f"{figures['accept_length']:.2f} ({', '.join(details)})"
