"""The commands. Each is a module of `jobs` with a function `run(settings, folder)` that returns its summary."""

from dataclasses import dataclass

_READING = ("data.path", "data.config", "data.split", "data.revision", "data.limit", "data.encoding", "data.columns.")
_PROMPTS = (*_READING, "data.template_options", "data.max_skipped")
_SAMPLING = ("decode.max_new_tokens", "decode.temperature", "decode.top_", "decode.batch_size")
_GRAMMARS = ("decode.json_schema", "decode.regex", "decode.ebnf")
_CAPTURERS = (
    *("cluster.address", "cluster.device", "cluster.dtype", "cluster.capturer", "cluster.threads"),
    *("cluster.store_gb", "cluster.wait_seconds", "cluster.timeout", "cluster.max_restarts"),
)


@dataclass(frozen=True)
class Command:
    purpose: str
    keys: tuple[str, ...]  # how the keys that it reads begin


COMMANDS = {
    "train": Command(
        "train a drafter, export it and measure it",
        (
            *("seed", "target.", "drafter.", "data.", "schedule.", "train.", "cache."),
            *("eval.", "decode.", "cluster.", "wandb.", "report."),
        ),
    ),
    "eval": Command(
        "measure a drafter by real speculative decoding",
        ("seed", "draft", "target.", "drafter.proposals", *_PROMPTS, "decode.", *_CAPTURERS),
    ),
    "prepare": Command(
        "tokenise data, and show what training would use",
        (
            *("target.path", "target.trust_remote_code", *_PROMPTS, "data.max_length", "data.last_turn_only"),
            *("data.preview", "data.cache_dir", "data.workers"),
        ),
    ),
    "regenerate": Command(
        "have the target answer prompts",
        ("seed", "target.", *_PROMPTS, *_SAMPLING, *_GRAMMARS, "regenerate.", *_CAPTURERS),
    ),
    "export": Command("turn a checkpoint into a servable folder", ("checkpoint", "target.path")),
    "bench": Command(
        "time the training step against a dense baseline",
        ("bench.", "cluster.device", "cluster.address", "cluster.store_gb"),
    ),
}
