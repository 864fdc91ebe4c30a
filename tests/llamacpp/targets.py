"""Tiny random targets with a real tokenizer, as llama.cpp takes only those that it knows."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from jobs.config.schema import DEMO_TARGET
from pipeline.hub import find_model
from pipeline.target.spec import read_target
from tests import tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "is_causal": False}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def save_target(folder, model_type="llama", seed=0, **options):
    usual = {"vocab_size": 49152, "num_hidden_layers": 6, "eos_token_id": 2, "max_position_embeddings": 512, **SIZES}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **usual | options))
    tiny.randomise(model, seed).save_pretrained(folder)
    real = find_model(DEMO_TARGET, "the tokenizer")
    for name in real.matching("tokenizer*.json"):
        shutil.copyfile(real.fetch([name]) / name, folder / name)
    return read_target(str(folder))
