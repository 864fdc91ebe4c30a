"""The one masked view of the settings, for all that is saved or shown. Nothing is ever computed from it."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote

from jobs.config.schema import INPUTS, TEXT
from jobs.config.values import Values, flatten, is_among
from jobs.migrations.settings import was_masked
from pipeline.errors import require
from pipeline.files import digest
from pipeline.masking import MASK, SHORTEST, is_value, secrets_of_environment, without_secrets

# Paths, names and numbers. Whatever words they have, they hold no secret, unless they are URLs.
PLAIN = (*INPUTS, *TEXT, "decode.regex", "schedule", "hydra.run", "hydra.sweep", "--config-dir", "--config-path")

_known: set[str] = set()


def masked(values: Any, hide: Callable[[str], str] = lambda secret: MASK) -> Any:
    """Return the settings, nested or by dotted key, with `hide(secret)` in the place of each secret."""
    return without_secrets(values, hide, PLAIN)


def without_text(value: Any) -> Any:
    """Keep numbers and switches, and give a short digest for anything else, which tells runs apart as well."""
    if isinstance(value, dict):
        return {name: without_text(item) for name, item in value.items()}
    return f"#{digest(value)[:6]}" if isinstance(value, str | list) else value


def refuse_masks(values: Values, typed: Collection[str]) -> None:
    """Refuse settings that have come back from a masked view. What is typed is meant as it is.

    A job may never need its server, so target.url is refused only where it is used.
    """
    for key, value in flatten(values):
        has_mask = masked({key: value}, lambda secret: secret.replace(MASK, "")) != masked({key: value}, str)
        require(is_among(key, (*typed, "target.url")) or not (has_mask or was_masked(value)), give_again(key))


def give_again(key: str) -> str:
    return f"{key} holds a secret, which is never saved. Give it again, as {key}=VALUE or {key}='${{oc.env:NAME}}'."


def remember_secrets(values: Any) -> None:
    """Note the secrets among these values, so that `scrubbed` hides them in any text."""

    def note(secret: str) -> str:
        # Libraries quote it as they have parsed it: escaped, decoded, without its scheme, or cut where a URL's ends.
        spellings = (json.dumps(secret)[1:-1], repr(secret)[1:-1], unquote(secret))
        parts = (re.sub(r"(?i)^(bearer|basic|token) +", "", secret), re.split("[/@]", secret)[0])
        _known.update(text for text in (secret, *spellings, *parts) if len(text) >= SHORTEST and is_value(secret))
        return MASK

    masked(values, note)


def known_secrets() -> tuple[str, ...]:
    """Return those that were noted and those of the environment, longest first."""
    return tuple(sorted(_known.union(secrets_of_environment()), key=len, reverse=True))


def scrubbed(text: str) -> str:
    for secret in known_secrets():
        text = text.replace(secret, MASK)
    return text
