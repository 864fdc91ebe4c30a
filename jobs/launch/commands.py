"""The commands. Each is a module of `jobs` with a function `run(invocation)` that returns its summary."""

from dataclasses import dataclass

_READING = ("data.path", "data.config", "data.split", "data.revision", "data.limit", "data.encoding", "data.columns")
_PROMPTS = (*_READING, "data.template_options", "data.max_skipped", "plan.serve_with")
_LENGTHS = ("data.max_length", "data.last_turn_only")
_SAMPLING = ("decode.max_new_tokens", "decode.temperature", "decode.top_k", "decode.top_p", "decode.batch_size")
_GRAMMARS = ("decode.json_schema", "decode.regex", "decode.ebnf")
_TRAINING = (
    *("seed", "target", "drafter", "data", "schedule", "train", "cache"),
    *("eval", "decode", "export", "cluster", "wandb", "report", "plan.gpus", "plan.serve_with"),
)
_CAPTURERS = (
    *("cluster.address", "cluster.device", "cluster.dtype", "cluster.capturers", "cluster.capturer_resource"),
    *("cluster.threads", "cluster.store_gb", "cluster.wait_seconds", "cluster.timeout", "cluster.max_restarts"),
    "plan.gpus",
)
_BUILDING = ("plan", "regenerate", *_TRAINING)


@dataclass(frozen=True)
class Command:
    purpose: str
    sections: tuple[str, ...]  # and single keys, that it reads


COMMANDS = {
    "build": Command("go from a model and prompts to a measured drafter", _BUILDING),
    "plan": Command("choose settings for your model and GPUs, and estimate memory and hours", _BUILDING),
    "train": Command("train a drafter, export it and measure it", _TRAINING),
    "eval": Command(
        "measure a drafter by real speculative decoding",
        ("seed", "draft", "target", "drafter.proposals", *_PROMPTS, "eval.against", "decode", "report", *_CAPTURERS),
    ),
    "prepare": Command(
        "tokenise data, and show what training would use",
        ("target.path", "target.revision", "target.trust_remote_code", "data", "plan.serve_with"),
    ),
    "regenerate": Command(
        "have the target answer prompts",
        ("seed", "target", *_PROMPTS, *_LENGTHS, *_SAMPLING, *_GRAMMARS, "regenerate", *_CAPTURERS),
    ),
    "export": Command(
        "turn a checkpoint or a drafter into a servable folder, and upload it",
        ("checkpoint", "draft", "target.path", "target.revision", "target.gguf", "data.path", "export"),
    ),
    "bench": Command(
        "time the training step against a dense baseline",
        ("bench", "cluster.device", "cluster.address", "cluster.store_gb"),
    ),
}
