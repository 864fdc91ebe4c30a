"""The one masked view of the settings, for all that is saved or shown."""

import os
import re
from collections.abc import Callable
from typing import Any

MASK = "***"
SECRET_NAME = re.compile(
    r"password|passwd|passphrase|secret|credential|authori[sz]ation|cookie|api.?key|(^|[^a-z])(keys?|token|auth|pwd)$"
)
ORDINARY_NAME = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|per)_token$|^(old)?pwd$")
NAMED_VALUE = re.compile(r"""([\w-]+)["']?\s*[:=]\s*(?:"([^"]+)"|'([^']+)'|([^\s,&}\]"'{\[]+))""")
# Inside a setting's text, as JSON or a query. Prose such as "one token: yes or no" is left alone.
EMBEDDED_VALUE = re.compile(r"""([\w-]+)(?:["']\s*:\s*|=)(?:"([^"]+)"|'([^']+)'|([^\s,&}\]"'{\[]+))""")
HIDDEN_VALUE = re.compile(r"""(^|[:=/"'])\*\*\*($|[@&"',])""")
URL_PASSWORD = re.compile(r"\w://(?:[^\s/@:]*:)?([^\s/@]+)@")
SHORTEST = 4  # characters. Hiding a shorter value wherever it occurs would garble all other text.

_known: set[str] = set()


def is_secret(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    return SECRET_NAME.search(words) is not None and not ORDINARY_NAME.search(words)


def secrets_in(text: str, pattern: re.Pattern[str]) -> list[str]:
    """Find secrets inside text: a URL's password, or a named value as JSON, YAML and overrides write it."""
    found = URL_PASSWORD.findall(text)
    for start in re.finditer(r"[\w-]+", text):
        match = pattern.match(text, start.start()) if is_secret(start[0]) else None
        if match:
            found.append(next(value for value in match.groups()[1:] if value))
    return [value for value in found if value not in ("null", "true", "false", MASK) and not value.startswith("$")]


def masked(value: Any, hide: Callable[[str], str] = lambda secret: MASK, is_hidden: bool = False) -> Any:
    """Return nested values with `hide(secret)` in the place of each secret."""
    if isinstance(value, dict):
        return {
            name: item if name == "regex" else masked(item, hide, is_hidden or is_secret(name))
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, hide, is_hidden) for item in value]
    if value is None or isinstance(value, bool) or value == "":
        return value
    if is_hidden:
        return hide(str(value))
    if isinstance(value, str):
        for secret in secrets_in(value, EMBEDDED_VALUE):
            value = value.replace(secret, hide(secret))
    return value


def remember_secrets(values: Any) -> None:
    """Note the secrets among these values, so that `scrubbed` hides them in any text."""

    def note(secret: str) -> str:
        if len(secret) >= SHORTEST:
            _known.add(secret)
        return MASK

    masked(values, note)
    if isinstance(values, str):  # an argument, or what Hydra prints
        for secret in secrets_in(values, NAMED_VALUE):
            note(secret)


def known_secrets() -> tuple[str, ...]:
    """Return those that were noted and those of the environment, longest first."""
    variables = [value for name, value in os.environ.items() if is_secret(name) and len(value) >= 4 * SHORTEST]
    return tuple(sorted(_known.union(variables), key=len, reverse=True))


def scrubbed(text: str) -> str:
    for secret in known_secrets():
        text = text.replace(secret, MASK)
    return text


def from_environment(secret: str) -> str:
    """Return the interpolation that reads this secret from the environment, or the mask if it is not there."""
    names = [name for name, value in os.environ.items() if value == secret and name.isidentifier()]
    return f"${{oc.env:{min(names)}}}" if names and len(secret) > SHORTEST else MASK
