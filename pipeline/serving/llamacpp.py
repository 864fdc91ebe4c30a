"""What llama.cpp serves, and the commands that convert and serve it."""

import shlex

from pipeline.hub import looks_like_hub_id
from pipeline.serving.pair import Pair

CONVERTER = ("python", "convert_hf_to_gguf.py")


def refusal(pair: Pair) -> str | None:
    config = pair.config
    if config.llamacpp_type is None:
        return f"It does not know {config.kind} drafters."
    if config.causality is None:
        return "It makes all layers causal or none, and this drafter has both kinds."
    if config.rope_parameters["rope_type"] == "llama3":
        return (
            "Its converter drops a drafter's llama3 RoPE scaling. Train with drafter.rope_parameters.rope_type=default."
        )
    # Its converter goes by the class's name, and not by what the model does.
    scales_embedding = (pair.target_architecture or pair.target_type).lower().startswith("gemma")
    if scales_embedding and not config.scales_embedding:
        return f"It gives a drafter this target's embedding scaled, and {config.kind} is trained on it unscaled."
    if config.scales_embedding and pair.target_type == "vaultgemma":
        return f"It gives a drafter this target's embedding unscaled, and {config.kind} is trained on it scaled."
    if pair.draft_vocabulary and config.llamacpp_type != "draft-dspark":
        return "Its converter reads a smaller vocabulary only for dspark."
    return config.llamacpp_obstacle


def command(pair: Pair, draft: str) -> str:
    lines = []
    folders = {"target": pair.target_path, "draft": draft}
    for name, place in folders.items():
        if looks_like_hub_id(place):
            revision = ["--revision", pair.target_commit] if name == "target" and pair.target_commit else []
            lines.append(["hf", "download", place, *revision, "--local-dir", name])
            folders[name] = name
    speculation = ["--spec-type", str(pair.config.llamacpp_type), "--spec-draft-n-max", str(pair.config.proposals)]
    lines += [
        [*CONVERTER, folders["target"], "--outfile", "target.gguf"],
        [*CONVERTER, folders["draft"], "--target-model-dir", folders["target"], "--outfile", "draft.gguf"],
        ["llama-server", "-m", "target.gguf", "-md", "draft.gguf", *speculation],
    ]
    return "\n".join(map(shlex.join, lines))


def remark(pair: Pair) -> str:
    return "Run these in a checkout of llama.cpp, which has the converter."
