"""What llama.cpp serves, and the commands that convert and serve it."""

import shlex
from typing import TYPE_CHECKING, Any, ClassVar

from actors.engines.description import Description, Launch
from pipeline.hub import looks_like_hub_id

if TYPE_CHECKING:
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec

CONVERTER = ("python", "convert_hf_to_gguf.py")


class LlamaCpp(Description):
    name = "llamacpp"
    title = "llama.cpp"
    order = 3
    drafters: ClassVar = {"dflash": "draft-dflash", "dflash2": "draft-dflash2", "dspark": "draft-dspark"}
    config_key = "llamacpp_type"
    best_drafter = "dspark"
    reads_smaller_vocabulary = True

    def refusal(self, pair: "Pair") -> str | None:
        config = pair.config
        if reason := super().refusal(pair):
            return reason
        if config.causality is None:
            return "It makes all layers causal or none, and this drafter has both kinds."
        if config.rope_parameters["rope_type"] == "llama3":
            cure = "Train with drafter.rope_parameters.rope_type=default."
            return f"Its converter drops a drafter's llama3 RoPE scaling. {cure}"
        # Its converter goes by the class's name, and not by what the model does.
        scales_embedding = (pair.target_architecture or pair.target_type).lower().startswith("gemma")
        if scales_embedding and not config.scales_embedding:
            return f"It gives a drafter this target's embedding scaled, and {config.kind} is trained on it unscaled."
        if config.scales_embedding and pair.target_type == "vaultgemma":
            return f"It gives a drafter this target's embedding unscaled, and {config.kind} is trained on it scaled."
        if pair.draft_vocabulary and self.method(config) != "draft-dspark":
            return "Its converter reads a smaller vocabulary only for dspark."
        if not getattr(config, "sample_from_anchor", True):
            return "With sample_from_anchor=false, it would run blocks that are one position too short."
        if config.predicts_confidence and not getattr(config, "confidence_head_with_markov", True):
            return "It cannot load a confidence head that does not read the previous token."
        return None

    def launch(self, pair: "Pair", draft: str) -> Launch:
        config = pair.config
        lines = []
        folders = {"target": pair.target_path, "draft": draft}
        for name, place in folders.items():
            if looks_like_hub_id(place):
                revision = ["--revision", pair.target_commit] if name == "target" and pair.target_commit else []
                lines.append(["hf", "download", place, *revision, "--local-dir", name])
                folders[name] = name
        speculation = ["--spec-type", str(self.method(config)), "--spec-draft-n-max", str(config.proposals)]
        lines += [
            [*CONVERTER, folders["target"], "--outfile", "target.gguf"],
            [*CONVERTER, folders["draft"], "--target-model-dir", folders["target"], "--outfile", "draft.gguf"],
            ["llama-server", "-m", "target.gguf", "-md", "draft.gguf", *speculation],
        ]
        return Launch("\n".join(map(shlex.join, lines)))

    def remark(self, pair: "Pair") -> str:
        return "Run these in a checkout of llama.cpp, which has the converter."

    def planned_drafter(self, target: "TargetSpec") -> dict[str, Any]:
        chosen = super().planned_drafter(target)
        if target.rope_parameters["rope_type"] == "llama3":  # which its converter drops
            chosen["drafter.rope_parameters.rope_type"] = "default"
        return chosen


ENGINE = LlamaCpp()
