"""Check that the logged replies which `regenerate.keep_replies` keeps are the target's."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch

from jobs.inputs.answer_settings import KEEP_REPLIES
from jobs.reporting.console import say, warn
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Example
from pipeline.data.sampling.split import prompts_in
from pipeline.errors import require
from pipeline.target.authorship import MOST_REPLIES, Excess, Logged, excess_of_each
from pipeline.target.first_layers import NoReference
from pipeline.target.spec import TargetSpec

CANDIDATES = 48  # records from all over the data, of which the fittest are scored


def check_author(target: TargetSpec, chat: ChatFormat, examples: Iterable[Example]) -> None:
    replies = _fittest(chat, examples)
    if not replies:
        warn("The logged replies are not checked, as none of those picked for the check can be trained on.")
        return
    say("Checking that the target could have written the logged replies. It runs once on this machine's processor.")
    try:
        excess = Excess.of(torch.cat(excess_of_each(target, replies)))
    except NoReference as reason:
        warn(f"The logged replies are not checked, as the target cannot run here ({reason}).")
        return
    require(
        not excess.is_foreign,
        f"The logged replies do not look like those of {target.source.name}: the target finds them too unlikely "
        f"(by {excess.mean:.2f} nats a token, over {excess.tokens} tokens). Unset {KEEP_REPLIES} to "
        "have it write new replies, or give the target.path and data.template_options that wrote them. "
        "`blockdraft train` trains on them without this check.",
    )


def _fittest(chat: ChatFormat, examples: Iterable[Example]) -> list[Logged]:
    """Pick the replies to score. Those with a grammar or a very long prompt come last, as they score unfairly."""
    found = []
    for example in examples:
        with suppress(SkipRecord):
            sample = chat.samples(example, last_turn_only=True)[-1]
            ids, supervised = np.array(sample.input_ids), np.array(sample.supervised)
            prompt = prompts_in(ids, supervised)[-1]
            answer = ids[len(prompt) :][supervised[len(prompt) :]]
            temperature = (getattr(example, "sampling", None) or {}).get("temperature", 1)
            if len(prompt) and len(answer):
                found.append((bool(example.grammar), Logged(prompt.tolist(), answer.tolist(), temperature)))
    # Every fourth comes first among equals, so that those which are taken still come from all over.
    spread = [one for start in range(CANDIDATES // MOST_REPLIES) for one in found[start :: CANDIDATES // MOST_REPLIES]]
    return [reply for _, reply in sorted(spread, key=lambda one: (one[0], bool(one[1].unseen)))[:MOST_REPLIES]]
