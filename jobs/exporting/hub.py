"""`export.push_to`: upload a drafter to the Hub, with a card and a config that name no local path."""

import json
import re
import shlex
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelCard, get_session
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers

from jobs.config.schema import ExportSettings
from jobs.inputs.origin import origin_of
from jobs.migrations.cards import subject_by_text
from jobs.reporting.card import CARD, LOCAL_TARGET, SUBJECT, Subject, card_file, read_findings, sealed_card, text_of
from jobs.reporting.console import say, warn
from jobs.reporting.withholding import WITHHELD, without_private_options
from pipeline.drafters.backbone import Drafter
from pipeline.errors import UserError, first_line, joined_lines, require
from pipeline.files import read_json
from pipeline.hub import ANSWER_SECONDS, ModelFiles, looks_like_hub_id
from pipeline.serving.folder import holds_weights_of, is_our_export
from pipeline.serving.origin import PREFIX, Origin
from pipeline.serving.pair import Pair

UPLOAD_SECONDS = 60  # of silence from the Hub
TOKEN_CURE = "To upload, set HF_TOKEN to a token that may write there."


def check_push(chosen: ExportSettings, origin: Origin, drafter: Drafter | None = None) -> None:
    """Refuse an upload that would fail, expose the drafter, or replace any but the same weights or the same run's."""
    name = chosen.push_to
    if name is None:
        return
    api = HfApi()
    with _asking_hub(name, ANSWER_SECONDS):
        account = api.whoami()
        try:
            there = api.model_info(name, timeout=ANSWER_SECONDS)
        except RepositoryNotFoundError:
            there = None
    _check_account(account, name, is_new=there is None)
    require(
        chosen.license is None or _hub_takes(chosen.license, name),
        f"export.license: the Hub does not take '{chosen.license}'. Use its spelling, such as apache-2.0 or mit.",
    )
    if there is None:
        return
    with tempfile.TemporaryDirectory() as scratch:
        with _asking_hub(name, ANSWER_SECONDS):
            with suppress(RepositoryNotFoundError):  # from a mirror that does not know the question
                api.auth_check(name, write=True)
            files = {file.rfilename for file in there.siblings or ()} - {".gitattributes"}
            for file in files & {"config.json", CARD}:
                api.hf_hub_download(name, file, local_dir=scratch)
        cure = "Choose another name."
        if files:
            require(
                is_our_export(Path(scratch)),
                f"export.push_to: {name} holds something that is not a drafter of blockdraft's. {cure}",
            )
            is_same = origin_of(ModelFiles(scratch)).is_same_run(origin)
            if not is_same and drafter is not None and "model.safetensors" in files:
                with _asking_hub(name, UPLOAD_SECONDS):
                    api.hf_hub_download(name, "model.safetensors", local_dir=scratch)
                is_same = holds_weights_of(Path(scratch), drafter)
            require(is_same, f"export.push_to: {name} holds another drafter, which this one would replace. {cure}")
    require(
        there.private or not chosen.private,
        f"export.push_to: {name} is public. Set export.private=false, or choose another name.",
    )


def _check_account(account: dict[str, Any], name: str, is_new: bool) -> None:
    """Judge by what the Hub says of the token, since trying would leave an empty repository."""
    owner = name.partition("/")[0]
    token = account.get("auth", {}).get("accessToken", {})
    require(token.get("role") != "read", f"export.push_to: the token may only read. {TOKEN_CURE}")
    scopes = token.get("fineGrained", {}).get("scoped")
    if scopes is not None:
        writable = {
            str(scope["entity"].get("name")).lower()
            for scope in scopes
            if any(re.fullmatch(r"repo\..*write", right) for right in scope["permissions"])
        }
        require(
            writable & {owner.lower(), name.lower()}, f"export.push_to: the token may not write to {name}. {TOKEN_CURE}"
        )
        return
    # One who may only read in an organisation can still have been given a repository there.
    teams = [team["name"] for team in account.get("orgs", ()) if not (is_new and team.get("roleInOrg") == "read")]
    owners = [account["name"], *teams]
    require(
        owner.lower() in map(str.lower, owners),
        f"export.push_to: the token may not write under {owner}. Choose a name under {' or '.join(owners)}.",
    )


def _hub_takes(licence: str, name: str) -> bool:
    """Ask what the Hub's client asks of a card before it uploads one."""
    card = {"content": f"---\nlicense: {json.dumps(licence)}\n---\n", "repoType": "model"}
    with _asking_hub(name, ANSWER_SECONDS):
        answer = get_session().post(f"{HfApi().endpoint}/api/validate-yaml", json=card, headers=build_hf_headers())
    return answer.status_code != HTTPStatus.BAD_REQUEST


def push(chosen: ExportSettings, pair: Pair, folder: Path, run: Path | None, edited: Path | None = None) -> str | None:
    """Upload the drafter in `folder`, if that is asked for, and return its address.

    `edited` is the user's card from where it was exported from. One that they have edited in `folder` comes first.
    """
    name = chosen.push_to
    if name is None:
        return None
    config = read_json(folder / "config.json", "Export it again.")
    if not looks_like_hub_id(str(pair.origin.target)):
        config.pop(f"{PREFIX}target", None)
    if card_file(folder).name != CARD:
        edited = folder / CARD
    if edited is None:
        licence = chosen.license or _licence_of(str(pair.origin.target), name)
        card = sealed_card(_without_paths(pair), name, folder, read_findings(run, pair, folder).public(), licence)
    else:
        card = _edited_card(edited, pair, folder, name, chosen.license)
        say(f"The card that goes up is yours, {edited}")
    files = [
        CommitOperationAdd("model.safetensors", folder / "model.safetensors"),
        CommitOperationAdd("config.json", (json.dumps(config, indent=2) + "\n").encode()),
        CommitOperationAdd(CARD, card.encode()),
    ]
    api = HfApi()
    with _asking_hub(name, UPLOAD_SECONDS):
        address = api.create_repo(name, private=chosen.private, exist_ok=True)
        api.create_commit(name, files, commit_message=f"Add a {pair.config.kind} drafter")
    say(f"The drafter is uploaded to {address}")
    return str(address)


def _public_name(target: str | None) -> str:
    return str(target) if looks_like_hub_id(str(target)) else LOCAL_TARGET


def _without_paths(pair: Pair) -> Pair:
    origin = replace(pair.origin, target=_public_name(pair.origin.target))
    pair = replace(pair, target_gguf=None)  # its commands then write the files, which do not go up
    return replace(without_private_options(pair), target_path=_public_name(pair.target_path), origin=origin)


def _edited_card(file: Path, pair: Pair, folder: Path, name: str, licence: str | None) -> str:
    """Return the user's card. The paths that we wrote in it, then or now, mean nothing on the Hub."""
    text = text_of(file)
    now = Subject.of(pair, str(folder), folder)
    then = Subject.on(text) or subject_by_text(file.parent, now, pair.origin.step)
    require(
        then.drafter == now.drafter,
        f"export.push_to: your {file} was written for other weights or another target, so nothing is uploaded. "
        f"Carry your edits over to the new card, {card_file(folder)}, keep that as {folder / CARD}, and run again.",
    )
    names = dict.fromkeys((*then.private, *now.private), WITHHELD)
    names |= {path: _public_name(path) for path in (*then.targets, *now.targets)}
    names |= dict.fromkeys((then.draft, str(file.parent), now.draft), name)
    spellings = {
        textwrap.indent(spelling, "    ")[4:]: public  # as a block of code has its later lines
        for path, public in names.items()
        for spelling in (shlex.quote(path), shlex.quote(json.dumps(path))[2:-2], path)  # the second in quoted JSON
    }
    longest_first = "|".join(map(re.escape, sorted(filter(None, spellings), key=len, reverse=True)))
    text = re.sub(longest_first, lambda found: spellings[found[0]], text)
    text = SUBJECT.sub(lambda _: Subject(now.drafter, name, []).comment, text)
    if licence is None:
        return text
    with _asking_hub(name, UPLOAD_SECONDS):  # whose client reads the card's YAML
        card = ModelCard(text)
    card.data["license"] = licence
    return str(card)


def _licence_of(target_path: str, name: str) -> str | None:
    source = target_path if looks_like_hub_id(target_path) else Path(target_path) / CARD
    try:
        licence = ModelCard.load(source, ignore_metadata_errors=True).data.get("license")
    except Exception:  # the Hub client's, YAML's and the system's
        licence = None
    # The licence "other" needs a name and a link of its own.
    if not isinstance(licence, str) or licence == "other" or not _hub_takes(licence, name):
        warn("The target's card names no usual licence, so the drafter's names none. Set export.license to add one.")
        return None
    return licence


@contextmanager
def _asking_hub(name: str, seconds: float) -> Iterator[None]:
    """Give the Hub's client, which would wait for ever, a limit. Turn its errors into one message."""
    session = get_session()
    before, session.timeout = session.timeout, seconds
    try:
        yield
    except Exception as error:  # the Hub client raises its own, httpx's and the system's
        raise UserError(f"export.push_to: the Hub did not take {name} {_cause_and_cure(error)}") from error
    finally:
        session.timeout = before


def _cause_and_cure(error: Exception) -> str:
    if isinstance(error, LocalTokenNotFoundError):
        return f"(there is no token). {TOKEN_CURE}"
    if not isinstance(error, HfHubHTTPError):
        return f"({first_line(error)}). Check that, and the network, and run the same command again."
    status = error.response.status_code
    cure = "Run the same command again later." if status >= 500 or status == 429 else "Mend that, and run again."
    reason = joined_lines(error.server_message or error.response.reason_phrase)
    return f"(HTTP {status}: {reason}). {TOKEN_CURE if status in (401, 403) else cure}"
