"""Hold plans against SGLang's own code: `python -m tests.sglang.plans FOLDER [key=value ...]`.

Each JSON file in the folder is a target's config. It is planned for three machines. Where the plan fits, SGLang must
accept the arguments of each use, and find room for the longest sample and for the planned requests.
"""

import argparse
import json
import logging
import shlex
import sys
import tempfile
import traceback
from pathlib import Path

from actors.engines.flags import flag_of
from actors.engines.sglang.description import ENGINE, server_flags
from jobs.launch.running import read_invocation
from jobs.planning.planner import make_plan
from jobs.planning.pricing import open_pricer
from pipeline.errors import UserError
from pipeline.serving.figures import Arm
from pipeline.serving.pair import Pair
from tests.sglang import pretended

MACHINES = ((1, "rtx4090"), (8, "h100"), (16, "h200"))
MARGIN = 8  # tokens that SGLang keeps free


def estimates(target, overrides):
    """Yield each machine's name, and the estimate of its plan."""
    for gpus, gpu in MACHINES:
        written = [f"target.path={target}", f"plan.gpus={gpus}", f"plan.gpu={gpu}", *overrides]
        invocation = read_invocation("plan", written)
        yield f"{gpus} {gpu}", make_plan(open_pricer(invocation.settings, invocation.given)).estimate


def resolved(memory, use, draft):
    """The launch command is parsed as the server does. The other uses go through the Python engine's options."""
    drafter = memory.job.identity.drafter
    if use == "serve":
        (draft / "config.json").write_text(json.dumps(drafter.to_json()))
        words = shlex.split(memory.launch(str(draft)))
        return pretended.from_flags(words[words.index("sglang.launch_server") + 1 :])
    own = ENGINE.capture_arguments(memory.target, drafter, drafter.taps) if use == "capture" else {}
    return pretended.from_options({**loading(memory), **own, **memory.engine_arguments[use]})


def check_arms(memory, draft):
    """Every arm's command must get the verified tokens that it stands for. Return the arms' kinds."""
    drafter = memory.job.identity.drafter
    pair = Pair.of_target(drafter, memory.target, tensor_parallel=memory.settings.target.tensor_parallel)
    arms = [Arm("drafter", 2, str(draft)), Arm("plain"), Arm("lookup", 2), *ENGINE.free_arms(memory.target, 2)]
    for arm in arms:
        words = shlex.split(ENGINE.command(pair, arm))
        got = pretended.resolved_view(pretended.from_flags(words[words.index("sglang.launch_server") + 1 :]))
        assert (got.speculative_algorithm is None) == (arm.kind == "plain"), arm
        assert not arm.proposals or got.speculative_num_draft_tokens == arm.proposals + 1, arm
    return dict.fromkeys(arm.kind for arm in arms)


def loading(memory):
    return {"model_path": memory.target.path, "tp_size": memory.settings.target.tensor_parallel, "dtype": "bfloat16"}


def check(memory, use, draft):
    """Return the requests that SGLang runs, and those planned."""
    ways = memory.settings.target.tensor_parallel
    loaded = (memory.size.weight_bytes + (2 * memory.drafter.parameters if use == "serve" else 0)) / ways
    taken = memory.trainer_bytes if use == "capture" and memory.job.layout.shares_gpu else 0
    got = pretended.granted(resolved(memory, use, draft), loaded, taken)

    longest = memory.job.identity.data.longest + MARGIN
    assert got.tokens >= longest, f"{got} has no room for {longest} tokens"
    running = min(got.requests, got.tokens // memory.sample_tokens)
    if got.sliding_tokens:
        assert got.sliding_tokens >= min(longest, got.window + got.chunk), f"{got} has no room for {longest} tokens"
        running = min(running, got.sliding_tokens // min(memory.sample_tokens, got.window))
    planned = {"capture": 1, "answer": memory.answered_at_once}.get(use, memory.most_served)
    assert running >= planned, f"{got} runs {running} requests, and {planned} are planned"
    if use == "answer":
        options = {**loading(memory), **memory.engine_arguments[use], "mem_fraction_static": None}
        own = pretended.share_of(pretended.from_options(options))
        assert memory.demands[use].vision_bytes or got.share <= own + 0.001, f"{got} leaves less than its own {own}"
    return int(running), planned


def judge(config, overrides, scratch):
    """Yield a verdict for each machine."""
    target, draft = scratch / "target", scratch / "draft"
    for folder in (target, draft):
        folder.mkdir()
    values = json.loads(config.read_text())
    for section in (values, values.get("text_config") or {}):
        section.pop("auto_map", None)  # the code that it names is not at hand
    (target / "config.json").write_text(json.dumps(values))
    for name, estimate in estimates(target, overrides):
        memory = estimate.memory
        if estimate.obstacle or memory.settings.target.engine != ENGINE.name:
            yield f"{name}: not held. {estimate.obstacle or 'It is planned for another engine.'}"
            continue
        with pretended.on_card(memory.machine.card):
            try:
                pretended.from_options(loading(memory))
            except Exception as error:
                yield f"{name}: UNKNOWN, as SGLang refuses the target without our arguments too: {error!r:.200}"
                continue
            try:
                counts = {use: check(memory, use, draft) for use in memory.engine_arguments}
                kinds = check_arms(memory, draft)
            except Exception as error:
                traceback.print_exc()
                yield f"{name}: FAILED: {error!r:.400}"
                continue
        shown = ", ".join(f"{use} {running} ({planned})" for use, (running, planned) in counts.items())
        ways = memory.settings.target.tensor_parallel
        yield f"{name}: holds, {ways} ways. Requests (planned): {shown}. Arms: {', '.join(kinds)}"


def check_spelling():
    """The server's parser must read options back from the flags that we make of them."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    pretended.ServerArgs.add_cli_args(parser)
    options = {"model_path": "a b", "tp_size": 2, "lora_target_modules": ["q_proj", "v_proj"]}
    options |= {"preferred_sampling_params": {"top_k": 3}, "forward_hooks": [{"name": "x"}]}
    for action in parser._actions:
        if isinstance(action, argparse.BooleanOptionalAction):
            options[action.dest] = not action.default if action.default is not None else False
        elif action.choices and flag_of(action.dest) not in action.option_strings:
            options[action.dest] = sorted(action.choices)[-1]
    parsed = vars(parser.parse_args(server_flags(options)))
    assert {name: parsed[name] for name in options} == options


def main(folder, *overrides):
    logging.disable(logging.WARNING)
    check_spelling()
    has_failed = False
    for config in sorted(Path(folder).glob("*.json")):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for verdict in judge(config, overrides, Path(scratch)):
                    print(f"{config.stem} on {verdict}", flush=True)
                    has_failed |= "FAILED" in verdict
            except UserError as error:
                print(f"{config.stem} is refused. {error}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
