"""The start-up check's margins on a real target: `python -m benchmarks.startup_check MODEL`."""

import sys

import torch

from pipeline.target.model import TargetModel
from pipeline.target.probe import TOLERANCE, logit_error, probe_tokens, typical_error
from pipeline.target.spec import read_target


@torch.no_grad()
def main(path: str) -> None:
    target = read_target(path)
    ids = probe_tokens(target)
    layers = range(target.depth)
    rounded, rounded_final = TargetModel(target, torch.device("cpu"), torch.bfloat16).capture(ids, layers)
    model = TargetModel(target, torch.device("cpu"), torch.float32)
    exact, exact_final = model.capture(ids, layers)
    final_norm = model.decoder.norm

    def tap_errors(shift: int) -> str:
        errors = [typical_error(rounded[:, tap + shift], exact[:, tap]) for tap in layers[1:-1]]
        return f"{min(errors):.1%} to {max(errors):.1%}"

    def teacher_error(final_hidden: torch.Tensor) -> str:
        logits = [model.vocabulary.teacher_logits(states.float()) for states in (final_hidden, exact_final)]
        return f"{logit_error(*logits):.1%}"

    print(f"| bf16 against fp32 | Error; the limit is {TOLERANCE[torch.bfloat16]:.0%} |\n|---|---|")
    print(f"| The right tap, for each layer | {tap_errors(0)} |")
    print(f"| A tap one layer early | {tap_errors(-1)} |")
    print(f"| A tap one layer late | {tap_errors(1)} |")
    print(f"| The right teacher | {teacher_error(rounded_final)} |")
    print(f"| A teacher normed twice | {teacher_error(final_norm(rounded_final.float()))} |")
    print(f"| A teacher not normed | {teacher_error(rounded[:, -1])} |")


if __name__ == "__main__":
    main(sys.argv[1])
