"""Whether a job needs GGUF files, and all that would keep it from writing or serving them."""

from actors.engines.description import Description
from actors.engines.registry import GGUF_SERVER, SERVERS
from jobs.config.schema import Settings
from pipeline.errors import require
from pipeline.serving.gguf.drafter import check_writable
from pipeline.serving.gguf.target import GgufTarget, open_gguf_target
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec


def gguf_server(settings: Settings) -> Description | None:
    """Return the engine that will serve, if it reads GGUF. It then does all the measuring."""
    return GGUF_SERVER if SERVERS[settings.plan.serve_with] is GGUF_SERVER else None


def exports_gguf(settings: Settings) -> bool:
    return settings.export.format == "gguf" or gguf_server(settings) is not None


def gguf_target(settings: Settings, target: TargetSpec, *pairs: Pair) -> GgufTarget:
    for pair in pairs:
        reason = GGUF_SERVER.refusal(pair)
        require(not reason, f"{GGUF_SERVER.title} would not serve this {pair.config.kind} drafter. {reason}")
        check_writable(pair.config)
    return open_gguf_target(target, settings.target.gguf)


def check_gguf_is_used(settings: Settings, is_used: bool) -> None:
    require(
        is_used or not settings.target.gguf,
        "target.gguf is for llama.cpp. Set target.engine=llamacpp to measure there, or export.format=gguf to export "
        "for it, or leave it out.",
    )
    require(
        gguf_server(settings) or not settings.target.llamacpp_options,
        "target.llamacpp_options are for a job that measures in llama.cpp. Set plan.serve_with=llamacpp, or leave "
        "them out.",
    )
