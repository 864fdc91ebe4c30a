"""Find the secrets among settings, and put something else in their places."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from pipeline.files import digest

MASK = "***"
SECRET_NAME = re.compile(
    r"password|passwd|passphrase|secret|credential|authori[sz]ation|cookie|api.?key"
    r"|(keys?|token|pass|pwd|jwt)$|(^|[^a-z])(auth|sig|signature)$"
)
ORDINARY_NAME = re.compile(
    r"^(old)?pwd$|(^|[^a-z])("
    r"(bos|eos|pad|unk|sep|cls|mask|per|sub)_?token|(mon|don|tur|hoc|joc|whis|lac|mic|hot|turn)keys?"
    r"|(by|com|encom|sur|tres|over|under|ask|first|second|last|one|two|single|multi|forward|backward|low|high)_?pass"
    r")$"
)
EVERYDAY_NAMES = ("key", "keys", "token", "pass", "auth", "sig", "signature")  # which mean no secret in a sentence
SHORTEST = 4  # characters. Hiding a shorter value wherever it occurs would garble all other text.
SHORTEST_KEY = 16  # characters. Where no name says more, a shorter value is more likely a switch or a word.
PROSE = re.compile(r"(^|\s)[^\W\d_]+[.,:!?]?(\s|$)|[^\0-\x7f]")  # has a plain word, or is not ASCII
# A password runs to the last @ of its URL, as people do not escape their own.
URL_PASSWORD = re.compile(r"""\w://(?:[^\s/:"']*:((?:(?!://)[^\s"])+)|([^\s/:@"']+))@""")
URL_QUERY = re.compile(r"""\w://[^\s"'?]*\?([^\s"'#]+)""")
QUERY_FIELD = re.compile(r"(?<=[?&])(?:([^&=]*)=|(?=[\w%*-]+(?:&|$)))([^&]+)")
AUTHORISATION = re.compile(
    r"""(?:authori[sz]ation["']?\s*[:=]\s*["']?\w+ +|^bearer +(?=\S+$))([^\s"'\]}]+)|^cookie: *(.+)""", re.I | re.M
)
NAME = re.compile(r"""(?<![\w/-])([\w-]+)(["']\s*:\s*| *= *|: *|(?<=\w) +)""", re.ASCII)  # but no part of a path
VALUE = re.compile(r""""((?:\\.|[^"\\])+)"|'([^']+)'|([\[{].*[\]}]|[^\s,;&}\]"']+)""")


@cache
def is_secret(name: object) -> bool:
    """Tell whether the name, or a part of a dotted one, says so."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower().split(".")
    return any(SECRET_NAME.search(part) and not ORDINARY_NAME.search(part) for part in parts)


def is_value(text: str) -> bool:
    """Tell whether the text could be a secret. A switch or an interpolation cannot, whatever its name."""
    return text not in ("null", "true", "false") and not text.startswith("${")


def secrets_of_environment() -> list[str]:
    named = [value for name, value in os.environ.items() if is_secret(name) and name.isidentifier()]
    return [value for value in named if len(value) >= SHORTEST_KEY and not os.path.exists(value)]


def without_secrets(value: Any, hide: Callable[[str], str] = lambda secret: MASK, plain: Collection[str] = ()) -> Any:
    """Return a text, or nested values, with `hide(secret)` in the place of each secret and all else as it was.

    At and below the dotted keys in `plain`, only a URL can hold one.
    """

    def walk(item: Any, key: str, is_hidden: bool) -> Any:
        is_plain = any(key.startswith(f"{name}.") for name in plain)
        if isinstance(item, dict):
            return {name: walk(one, f"{key}{name}.", is_hidden or is_secret(name)) for name, one in item.items()}
        if isinstance(item, list):  # which may be a header's name and value, or a command line
            pairs = pairwise(["", *item])
            return [walk(one, key, is_hidden or _names_the_next(before, item)) for before, one in pairs]
        if item is None or isinstance(item, bool) or item == "":
            return item
        if is_hidden and not is_plain:
            return hide(str(item))
        return _in_text(item, hide) if isinstance(item, str) and (not is_plain or "://" in item) else item

    return walk(value, "", is_hidden=False)


def storable(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with a stand-in for each that holds a secret. `are_stored_as` can still tell a change."""
    shown = without_secrets(options)
    return {name: value if shown[name] == value else _stand_in(value) for name, value in options.items()}


def are_stored_as(options: dict[str, Any], stored: object) -> bool:
    if not isinstance(stored, dict) or stored.keys() != options.keys():
        return False
    return all(stored[name] in (value, _stand_in(value)) for name, value in options.items())


def _places(text: str, is_prose: bool) -> Iterator[tuple[int, int]]:
    """Yield where each secret starts and ends. They may overlap."""
    found = [*URL_PASSWORD.finditer(text), *AUTHORISATION.finditer(text)]
    for name in NAME.finditer(text):
        value = VALUE.match(text, name.end())
        if value and is_secret(name[1]) and _is_assignment(name, value, is_prose):
            found.append(value)
    spans = [*(match.span(match.lastindex or 0) for match in found), *_in_queries(text, is_prose)]
    yield from ((start, end) for start, end in spans if is_value(text[start:end]))
    for secret in secrets_of_environment():
        yield from (match.span() for match in re.finditer(re.escape(secret), text))


def _in_queries(text: str, is_prose: bool) -> Iterator[tuple[int, int]]:
    """Yield the places in URLs' queries that may hold a key. In a link within a sentence, only long values count."""
    for query in URL_QUERY.finditer(text):
        for field in QUERY_FIELD.finditer(text, *query.span(1)):
            name, value = field.groups()
            if len(value) >= SHORTEST_KEY or value == MASK:
                yield field.span(2)
            elif name and len(value) >= SHORTEST and is_value(value) and not is_prose and not is_secret(name):
                yield field.span()  # with its name, or the `train` of `?split=train` would be hidden in all other text


def _is_assignment(name: re.Match[str], value: re.Match[str], is_prose: bool) -> bool:
    """Tell a query's field, a flag, a header or a line of JSON from a sentence that happens to have such a word."""
    before, after = name.string[: name.start()], name.string[value.end() :]
    if name[2].isspace():
        return name[1].startswith("--") and not value[0].startswith("--")
    if not is_prose or before.endswith(("?", "&")):
        return True
    is_a_line = not before.rpartition("\n")[2].strip(" -") and not after.partition("\n")[0].strip()
    return name[1].lower() not in EVERYDAY_NAMES and (is_a_line or not name[2].startswith(":"))


def _in_text(text: str, hide: Callable[[str], str]) -> str:
    places: list[tuple[int, int]] = []
    for start, end in sorted(_places(text, is_prose=text[0] not in "{[" and bool(PROSE.search(text)))):
        if places and start < places[-1][1]:
            places[-1] = places[-1][0], max(places[-1][1], end)
        else:
            places.append((start, end))
    for start, end in reversed(places):
        text = text[:start] + hide(text[start:end]) + text[end:]
    return text


def _names_the_next(item: object, items: list[Any]) -> bool:
    is_name = isinstance(item, str) and re.fullmatch(r"[\w-]+", item) and is_secret(item)
    return bool(is_name) and (str(item).startswith("--") or (len(items) == 2 and item not in EVERYDAY_NAMES))


def _stand_in(value: object) -> str:
    return MASK + digest(value)[:6]  # too short to find a secret by
