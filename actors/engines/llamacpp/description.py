"""What llama.cpp serves, and how it is launched."""

import re
import shlex
import shutil
import subprocess
from typing import TYPE_CHECKING, Any, ClassVar

from actors.engines.description import Description, Launch, program_path
from actors.engines.flags import spelled
from pipeline.errors import require
from pipeline.masking import without_secrets
from pipeline.serving.figures import Arm
from pipeline.serving.gguf import ARCHITECTURES, DRAFT_FILE, TARGET_FILE

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec

PROGRAM = "llama-server"
INSTALL = "Put a recent one on the PATH, or run `make llama-server` in a clone of blockdraft, which builds it."
EXPORTED = "gguf"  # the folder that a command exports to, if the pair has no files yet
# How many tokens must match, by lookup's proposals. The fewer suit answers that reuse words, and the more answers that
# copy. Its own sizes, a match of 12 for 48, are found too rarely and cost too much on a CPU.
LOOKUP_MATCH = {3: 1, 5: 2}


class LlamaCpp(Description):
    name = "llamacpp"
    title = "llama.cpp"
    order = 3
    drafters: ClassVar = {"dflash": "draft-dflash", "dflash2": "draft-dflash2", "dspark": "draft-dspark"}
    config_key = "llamacpp_type"
    best_drafter = "dspark"
    reads_smaller_vocabulary = True
    server = "actors.engines.llamacpp.server:LlamaCppServer"

    def refusal(self, pair: "Pair") -> str | None:
        config = pair.config
        if reason := super().refusal(pair):
            return f"{reason} Train one with drafter=dspark."
        if config.causality is None:
            return "It makes all layers causal or none, and this drafter has both kinds."
        if config.rope_parameters["rope_type"] == "llama3":
            cure = "Train with drafter.rope_parameters.rope_type=default."
            return f"It is given a drafter without its llama3 RoPE scaling. {cure}"
        # Its converter goes by the class's name, and not by what the model does.
        scales_embedding = (pair.target_architecture or pair.target_type).lower().startswith("gemma")
        if scales_embedding and not config.scales_embedding:
            return f"It gives a drafter this target's embedding scaled, and {config.kind} is trained on it unscaled."
        if config.scales_embedding and pair.target_type == "vaultgemma":
            return f"It gives a drafter this target's embedding unscaled, and {config.kind} is trained on it scaled."
        if pair.draft_vocabulary and self.method(config) != "draft-dspark":
            return "It is given a smaller vocabulary only for dspark."
        if not getattr(config, "sample_from_anchor", True):
            return "With sample_from_anchor=false, it would run blocks that are one position too short."
        if config.predicts_confidence and not getattr(config, "confidence_head_with_markov", True):
            return "It cannot load a confidence head that does not read the previous token."
        return None

    def launch(self, pair: "Pair", draft: str) -> Launch:
        return Launch(self.command(pair, Arm("drafter", pair.config.proposals, draft)))

    def command(self, pair: "Pair", arm: Arm) -> str:
        lines, types = [], []
        options: dict[str, Any] = {"model": pair.target_gguf or _to_bring(pair) or f"{EXPORTED}/{TARGET_FILE}"}
        if arm.kind == "lookup" or arm.with_lookup:
            types.append("ngram-simple")
            proposals = arm.proposals if arm.kind == "lookup" and arm.proposals else max(LOOKUP_MATCH)
            options |= {"spec_ngram_simple_size_n": LOOKUP_MATCH[proposals], "spec_ngram_simple_size_m": proposals}
        if arm.draft is not None:
            types.append(str(self.method(pair.config)))
            folder = arm.draft if pair.target_gguf else EXPORTED
            options |= {"model_draft": f"{folder}/{DRAFT_FILE}", "spec_draft_n_max": arm.proposals}
            options["spec_draft_p_min"] = arm.confidence_threshold or None
            if pair.target_gguf is None:
                lines.append(_export(pair, arm.draft))
        options |= {"spec_type": ",".join(types) or None, "offline": True, **pair.server_arguments(self.name)}
        return "\n".join(map(shlex.join, [*lines, [PROGRAM, *spelled(options, lambda _: True)]]))

    def free_arms(self, target: "TargetSpec", proposals: int) -> list[Arm]:
        return [Arm("lookup", count) for count in LOOKUP_MATCH]

    def fewer_proposals(self, config: "DrafterConfig") -> bool:
        return self.method(config) in ("draft-dflash", "draft-dspark")

    def installed_version(self) -> str:
        found = re.search(r"version: (.+)", _run("--version").stdout)
        return found[1] if found else "of an unknown version"

    def check_installation(self, for_capture: bool) -> None:
        program = shutil.which(PROGRAM, path=program_path())
        require(program, f"llama.cpp's {PROGRAM} is not installed. {INSTALL}")
        require("draft-dspark" in _run("--help").stdout, f"{program} does not know block drafters. {INSTALL}")

    def check_flags(self, options: dict[str, Any]) -> None:
        """The program reads its flags in order, and ends at --version."""
        self.check_installation(for_capture=False)
        for name, value in without_secrets(options).items():
            words = spelled({name: value}, lambda _: True)
            require(
                _run(*words, "--version").returncode == 0,
                f"{PROGRAM} does not take `{shlex.join(words)}`. Mend target.llamacpp_options.{name} as "
                f"`{PROGRAM} --help` shows, or leave it out.",
            )

    def planned_drafter(self, target: "TargetSpec") -> dict[str, Any]:
        chosen = super().planned_drafter(target)
        if target.rope_parameters["rope_type"] == "llama3":  # which its converter drops
            chosen["drafter.rope_parameters.rope_type"] = "default"
        return chosen


def _to_bring(pair: "Pair") -> str | None:
    """Stand in for the user's own file, of a target that we do not write."""
    return None if pair.target_type in ARCHITECTURES.values() else "YOUR_TARGET.gguf"


def _export(pair: "Pair", draft: str) -> list[str]:
    target = [f"target.path={pair.origin.target or pair.target_path}"]
    if pair.target_commit:
        target.append(f"target.revision={pair.target_commit}")
    if file := _to_bring(pair):
        target.append(f"target.gguf={file}")
    return ["blockdraft", "export", f"draft={draft}", *target, "export.format=gguf", f"output_dir={EXPORTED}"]


def _run(*words: str) -> "subprocess.CompletedProcess[str]":
    program = shutil.which(PROGRAM, path=program_path()) or PROGRAM
    return subprocess.run([program, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


ENGINE = LlamaCpp()
