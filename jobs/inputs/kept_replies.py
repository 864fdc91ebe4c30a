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
        warn("The logged replies are not checked, as none of those that were drawn can be trained on.")
        return
    say("Checking that the target could have written the logged replies. It runs once on this machine's processor.")
    try:
        excess = Excess.of(torch.cat(excess_of_each(target, replies)))
    except NoReference as reason:
        warn(f"The logged replies are not checked, as the target cannot run here ({reason}).")
        return
    require(
        not excess.is_foreign,
        f"The logged replies do not look like those of {target.source.name}: over {excess.tokens} of their tokens, "
        f"it is {excess.mean:.2f} nats a token more surprised than it would be by its own. Unset {KEEP_REPLIES} to "
        "have it answer anew, or give the target.path and data.template_options that served them. "
        "`blockdraft train` takes them unchecked.",
    )


def _fittest(chat: ChatFormat, examples: Iterable[Example]) -> list[Logged]:
    """A grammar forces tokens, and a prompt that is cut hides reasons for them, so such replies come last."""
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
