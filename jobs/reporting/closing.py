"""What a command says when it is done. The verdict and its command come last."""

import textwrap
from pathlib import Path

from actors.engines.registry import SERVERS, refusals, sizing
from jobs.reporting import evidence
from jobs.reporting.card import CARD
from jobs.reporting.console import say, show_table, warn
from jobs.reporting.serving import LoggedRequests, Offer, chosen_offer, drafter_offers, refused_options
from jobs.reporting.summary import Measured
from pipeline.serving.figures import Measurement
from pipeline.serving.pair import Pair


def show_measurement(measured: Measurement) -> None:
    if len(measured.sets) > 1:
        for name, figures in measured.sets.items():
            say(f"Accepted length on {name}: {evidence.accepted_length(figures)}")
    say(f"Accepted length: {evidence.accepted_length(measured)}")
    _say_each(evidence.trained_on(measured))
    say("Acceptance by position: " + " ".join(f"{share:.0%}" for share in measured.acceptance_by_position))
    if measured.identical_prompts is not None:
        say(f"Output identical to plain decoding: {measured.identical_prompts} of {measured.prompts} prompts")
    loads = evidence.loads_table(measured).without(evidence.GAIN)  # which the verdict states
    contexts = [evidence.context_table(measured)] if len(measured.by_context) > 1 else []
    for table in (*contexts, evidence.against_table(measured), loads, evidence.tried_table(measured)):
        if table:
            show_table(list(map(_stacked, table.heads)), [list(map(_stacked, row)) for row in table.rows])
    for one in measured.tried:
        if one.changed_answers:
            say(f"Timed answers of {one.arm.title} that differ from plain decoding's: {one.changed_answers}")
    _say_each(evidence.cache_lost(measured), evidence.conditions(measured), *measured.not_timed)


def show_serving(pair: Pair, card: Path, measured: Measurement | None) -> None:
    folder = card.parent
    if card.name != CARD:
        warn(f"{folder / CARD} was edited, so it is kept. The new model card is {card.name}.")
    say(f"The drafter is in {folder}")
    timed = _timed_engine(measured)
    offers = drafter_offers(measured, pair, str(folder))
    lead = "To try it all the same" if measured and measured.deploy == "no" else "Serve it"
    for engine, offer in offers.items():
        if timed in (None, engine) and (measured is None or offer.command != measured.command):
            _show_offer(f"{lead} with {engine}", offer)
    if timed is None:
        _say_each(sizing(pair), *(f"Not with {engine}. {reason}" for engine, reason in refusals(pair).items()))
    else:
        _say_each(sizing(pair), f"For other engines, see {card}")


def show_verdict(measured: Measurement | None, pair: Pair, logged: LoggedRequests, advice: str = "") -> None:
    _say_each(evidence.past_training(measured, pair.origin), *refused_options(pair, logged, _timed_engine(measured)))
    verdict = measured or Measured()
    if advice and measured and measured.deploy != "yes":
        say(f"{advice} To train another drafter, choose another output_dir. train.steps sets the steps.")
    say(f"\nDeploy: {verdict.deploy}. {verdict.deploy_reason}")
    if offer := chosen_offer(measured, pair):
        _show_offer(offer.label, offer)


def _timed_engine(measured: Measurement | None) -> str | None:
    """Return the title of the server that was timed. That is the user's, and the others would be clutter."""
    return SERVERS[measured.timed_with].title if measured and measured.timed_with in SERVERS else None


def _stacked(cell: evidence.Cell) -> str:
    return f"{cell.text}\n({cell.aside})" if cell.aside else cell.text


def _show_offer(label: str, offer: Offer) -> None:
    _say_each(f"{label}:\n{textwrap.indent(offer.command, '  ')}", offer.remark)


def _say_each(*texts: str) -> None:
    for text in filter(None, texts):
        say(text)
