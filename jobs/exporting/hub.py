"""`export.push_to`: upload a drafter to the Hub, with a card and a config that name no local path."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelCard
from huggingface_hub.errors import RepositoryNotFoundError

from jobs.config.schema import ExportSettings
from jobs.reporting.card import CARD, LOCAL_TARGET, TAG, card_text
from jobs.reporting.console import say, warn
from pipeline.errors import UserError, first_line, require
from pipeline.files import read_json
from pipeline.hub import looks_like_hub_id
from pipeline.serving.figures import Measurement
from pipeline.serving.folder import TARGET_KEY
from pipeline.serving.pair import Pair


def check_push(chosen: ExportSettings) -> None:
    """Refuse, before any long work, an upload that would fail, expose the drafter or replace another model."""
    if chosen.push_to is None:
        return
    api = HfApi()
    with _hubs_errors(chosen.push_to):
        api.whoami()
        try:
            there = api.model_info(chosen.push_to)
        except RepositoryNotFoundError:
            return
    files = {file.rfilename for file in there.siblings or ()}
    require(
        TAG in (there.tags or ()) or files <= {".gitattributes"},
        f"export.push_to: {chosen.push_to} holds something that is not a drafter of blockdraft's. Choose another name.",
    )
    require(
        there.private or not chosen.private,
        f"export.push_to: {chosen.push_to} is public. Set export.private=false, or choose another name.",
    )


def push(chosen: ExportSettings, pair: Pair, folder: Path, measured: Measurement | None) -> str | None:
    """Upload the drafter in `folder`, if that is asked for, and return its address."""
    name = chosen.push_to
    if name is None:
        return None
    licence = chosen.license or _licence_of(pair.target_path)
    config = read_json(folder / "config.json", "Export it again.")
    if not looks_like_hub_id(pair.target_path):
        pair = replace(pair, target_path=LOCAL_TARGET)
        config.pop(TARGET_KEY, None)
    files = [
        CommitOperationAdd("model.safetensors", folder / "model.safetensors"),
        CommitOperationAdd("config.json", (json.dumps(config, indent=2) + "\n").encode()),
        CommitOperationAdd(CARD, card_text(pair, name, measured, licence).encode()),
    ]
    api = HfApi()
    with _hubs_errors(name):
        address = api.create_repo(name, private=chosen.private, exist_ok=True)
        api.create_commit(name, files, commit_message=f"Add a {pair.config.kind} drafter")
    say(f"The drafter is uploaded to {address}")
    return str(address)


def _licence_of(target_path: str) -> str | None:
    source = target_path if looks_like_hub_id(target_path) else Path(target_path) / CARD
    try:
        licence = ModelCard.load(source, ignore_metadata_errors=True).data.get("license")
    except Exception:  # the Hub client's, YAML's and the system's
        licence = None
    if not isinstance(licence, str) or licence == "other":  # which needs a name and a link of its own
        warn("The target's card names no usual licence, so the drafter's names none. Set export.license to add one.")
        return None
    return licence


@contextmanager
def _hubs_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client raises its own, httpx's and the system's
        raise UserError(
            f"export.push_to: the Hub did not take {name} ({first_line(error)}). "
            "Check the network, and set HF_TOKEN to a token that may write there."
        ) from error
