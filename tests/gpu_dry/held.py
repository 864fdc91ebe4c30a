"""Weigh what real DeepSpeed trainers hold between steps, so that no test takes that from the planner's formula."""

import gc

import torch

from actors.runtime.actor import Actor
from actors.runtime.group import Group
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.resources import ResourceRequest
from actors.trainer import Trainer, TrainerSetup
from pipeline.training.initialisation import Initialisation
from tests import tiny


class Weighed(Trainer):
    def bytes_per_parameter(self):
        """All tensors of the process, but for the target's vocabulary and the checkpoint's copy in host memory."""

        def sizes(tensors):
            return {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}

        gc.collect()
        held = sizes(one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
        writer, vocabulary = self._writer, self._vocabulary
        others = sizes([*writer.weights.values(), *writer.moments.values(), vocabulary.embedding, vocabulary.head])
        parameters = sum(parameter.numel() for parameter in self._parameters.values())
        return sum(size for address, size in held.items() if address not in others) / parameters


def bytes_per_parameter(folder):
    """Return them in bf16, as a function of the number of trainers. Two sizes of group tell shared from copied."""
    setup = TrainerSetup(Initialisation(tiny.make_config(), tiny.spec(), 0), (0.9, 0.95), 0.0, 1.0)
    with reserve([ResourceRequest("trainers", 3, 0)], Hardware("cpu", "bfloat16", 1), 20) as placements:
        first, *others = placements["trainers"]
        with (
            Group([Actor(first, Weighed, setup, 0, 1)], 300) as one,
            Group([Actor(place, Weighed, setup, rank, 2) for rank, place in enumerate(others)], 300) as two,
        ):
            for group in (one, two):
                group.on_each(Trainer.join, folder / f"meeting-{len(group)}", 300, None)
            alone, paired = (max(group.on_each(Weighed.bytes_per_parameter)) for group in (one, two))
    shared = 2 * (alone - paired)
    print(f"A trainer holds {alone - shared:.2f} bytes a parameter, and its share of {shared:.2f} more.")
    return lambda trainers: alone - shared + shared / trainers
