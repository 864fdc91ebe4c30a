"""From a checkpoint to a folder that an engine serves."""

from pathlib import Path

import torch

from pipeline.serving.card import write_model_card
from pipeline.serving.folder import drafter_with, write_drafter
from pipeline.training.checkpoint import Checkpoint


def export(checkpoint: Checkpoint, folder: Path) -> Path:
    """Write the drafter and its model card, and return the card's file."""
    state = checkpoint.state
    drafter = drafter_with(state.config, checkpoint.weights())
    write_drafter(folder, drafter, getattr(torch, state.dtype), state.target_path)
    return write_model_card(state, folder)
