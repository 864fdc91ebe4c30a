"""From target.url to the user's server, with its key kept out of all that is shown."""

import base64
import os
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from jobs.config.loading import Invocation
from jobs.config.schema import DEMO_TARGET, Settings
from jobs.config.secrets import give_again, remember_secrets, scrubbed
from jobs.config.validation import with_values
from jobs.inputs.sources import longest_sample
from jobs.reporting.console import say, warn
from pipeline.errors import joined_lines, require
from pipeline.masking import MASK
from pipeline.target.spec import TargetSpec, read_target

if TYPE_CHECKING:
    from actors.engines.remote import RemoteServer

FIRST_CONTACT_SECONDS = 20  # a mistyped address is not waited for as a restart is


def open_server(settings: Settings, target: TargetSpec, is_first_contact: bool = False) -> "RemoteServer":
    from openai import AsyncOpenAI, omit  # which takes a second that other jobs need not wait

    from actors.engines.remote import KEY_VARIABLE, RemoteServer
    from actors.engines.retrying import Retrier

    require(MASK not in str(settings.target.url), give_again("target.url"))
    url = urlsplit(str(settings.target.url))
    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(key.isascii() and key.isprintable(), f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
    authorisation = f"Bearer {key or 'none'}"
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}")
        authorisation = f"Basic {base64.b64encode(login.encode()).decode()}"
    if key or url.username is not None:
        remember_secrets({"authorization": authorisation})
    api = AsyncOpenAI(
        base_url=f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/').removesuffix('/v1')}/v1",
        default_query=dict(parse_qsl(url.query)),
        # The library would take these three from OpenAI's own variables, which are not meant for this server.
        api_key="none",
        default_headers={"Authorization": authorisation, "OpenAI-Organization": omit, "OpenAI-Project": omit},  # type: ignore[dict-item]
        max_retries=0,
        timeout=None,
    )
    timeout = settings.cluster.timeout
    retrier = Retrier(timeout, FIRST_CONTACT_SECONDS if is_first_contact else timeout, warn, _quoted)
    return RemoteServer(api, target, settings.target.served_name, retrier, warn)


def _quoted(reason: object) -> str:
    """Shorten a server's error to one line. Secrets are hidden first, as one cut in two would not be found."""
    return joined_lines(scrubbed(str(reason or "no reason given")))


def meet_server(settings: Settings) -> int | None:
    """Check all that needs neither weights nor data. Return the server's longest request, if that is a limit."""
    chosen = settings.target
    if chosen.url is None:
        return None
    target = read_target(chosen.path or DEMO_TARGET, chosen.trust_remote_code, chosen.revision, with_weights=False)
    with closing(open_server(settings, target, is_first_contact=True)) as server:
        longest = min((model.longest for model in server.candidates() if model.longest), default=None)
    return longest if longest and longest < longest_sample(settings.data, target) else None


def within(longest: int | None, settings: Settings, invocation: Invocation) -> Settings:
    """Lower data.max_length to what the server takes. The user's own is not changed, or a resume would differ."""
    if longest is None or settings.data.max_length <= longest:
        return settings
    takes = f"The server at target.url takes {longest} tokens in a request"
    require(
        "data.max_length" not in invocation.written.keys,
        f"{takes}. Lower data.max_length to that, or start the server with a longer context.",
    )
    say(f"{takes}, so the job has data.max_length={longest}.")
    return with_values(settings, {"data.max_length": longest})
