"""A session of 128k tokens and 20 replies at Qwen3-8B's size, from its plan to its micro-batches on the meta device."""

import json

import numpy as np
import pytest

from jobs.launch import cli
from jobs.resolving.drafter import choose_drafter
from pipeline.data.sampling.replies import Replies
from pipeline.data.sampling.sampler import Part, Sampler, SamplerOptions
from pipeline.target.config import read_config
from pipeline.target.spec import describe
from tests import runs, tiny
from tests.configs import save_config
from tests.families import edit_config
from tests.gpu_dry.plans import CARD_MIB, USABLE
from tests.gpu_dry.trace import meta_as_gpu, meta_model, recipe_model, trace_step
from tests.traffic import said

pytestmark = pytest.mark.gpu_dry
TOKENS = 2**17
REPLIES = 20
ANSWER = 800
WINDOW = "drafter.sliding_window=2048"


def feeds_of(tokens, replies, config, train):
    """Return the micro-batches of one step over all replies of a session."""
    stops = np.arange(1, replies + 1) * tokens // replies
    supervised = (stops[:, None] - np.arange(tokens) - 1 < ANSWER) & (np.arange(tokens) < stops[:, None])
    session = np.zeros(replies, np.int64)
    part = Part([(np.arange(tokens) % 1000, supervised.any(0))], Replies(session, stops - ANSWER, stops, session), 1)
    caps = (train.anchors, config.proposals, train.row_tokens, train.row_blocks, config.reach)
    return Sampler([part], SamplerOptions(0, replies, *caps)).feeds(0)


@pytest.mark.parametrize("window", [[], [WINDOW]], ids=["full", "sliding"])
def test_it_fits_an_h100_as_its_plan_says(window, held, model, tmp_path):
    target = edit_config(save_config("qwen3-8b", model), max_position_embeddings=TOKENS + 8)
    turn = [said("user", tiny.words(np.random.default_rng(0), TOKENS // REPLIES - ANSWER - 9)), said("assistant", "w1")]
    data = tiny.write_lines(tmp_path / "session.jsonl", [{"messages": turn * REPLIES}])
    given = (f"target.path={target}", f"data.path={data}", f"data.max_length={TOKENS}", "train.compile=false", *window)
    cli.run("plan", [*given, f"output_dir={tmp_path / 'plan'}", "plan.gpu=h100", "plan.gpus=2"])
    account = json.loads((tmp_path / "plan" / "plan.json").read_text())
    assert (account["fits"], account["chosen"]["drafter.layers"], sum(account["left_out"].values())) == (True, 5, 0)

    settings = runs.settings("--config-dir", str(tmp_path / "plan"), "--config-name", "recipe")
    config = choose_drafter(settings, describe(read_config(target, False), str(target)))
    feeds = feeds_of(TOKENS, REPLIES, config, settings.train)
    assert sum(len(feed.batch.anchors) for feed in feeds) == REPLIES * settings.train.anchors
    assert max(feed.batch.positions.max() for feed in feeds) == TOKENS - 1
    heaviest = feeds[0].batch
    with meta_as_gpu():
        traced = meta_model(config, settings, np.arange(config.vocab_size // 2))
        peak = trace_step(traced, heaviest, settings.schedule.stages["e2e_tv"]).peak_bytes
    beside = 2.5 * config.vocab_size + len(heaviest.input_ids) * (len(config.taps) + 1)  # tables, and the next states
    total = peak + 2 * beside * config.hidden_size + held(1) * sum(one.numel() for one in traced.parameters())
    print(f"Traced {total / 1e9:.1f} GB, and planned {account['memory_gb']}")
    assert total <= account["memory_gb"]["trainer"] * 1e9 < USABLE * CARD_MIB["h100"] * 2**20
    assert (
        feeds[0].bundles[0][0].rows * (len(config.taps) + 1) * config.hidden_size * 2
        < account["memory_gb"]["store"] * 1e9
    )


def test_with_a_window_ten_times_the_prompt_costs_the_trainer_and_the_store_no_more():
    settings = runs.settings("experiment=qwen3_8b_dfly", "train.compile=false", "drafter.layers=1", WINDOW)
    costs = []
    with meta_as_gpu():
        model = recipe_model(settings)
        for prompt in (4000, 40_000):
            (feed,) = feeds_of(prompt + ANSWER, 1, model.drafter.config, settings.train)
            trace = trace_step(model, feed.batch, settings.schedule.stages["lk"])
            costs.append([trace.product_flops, trace.peak_bytes, trace.traffic.total(), feed.bundles[0][0].rows])
    assert costs[1] == pytest.approx(costs[0], rel=0.02)
