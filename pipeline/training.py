"""One row's forward pass: from the target's hidden states to a loss."""

from collections.abc import Callable

from torch import Tensor, nn

from pipeline.blocks import Row, upload
from pipeline.drafters.backbone import Drafter, Slots
from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadOutput
from pipeline.losses.terms import Denominators, Objective
from pipeline.target.vocabulary import Vocabulary


class RowLoss(nn.Module):
    """The module that DeepSpeed wraps. Its parameters are the drafter's, and every row reaches them all."""

    def __init__(self, drafter: Drafter, vocabulary: Vocabulary, head: Callable[..., HeadOutput] = fused_head) -> None:
        super().__init__()
        self.drafter, self._vocabulary, self._head = drafter, vocabulary, head

    def forward(
        self, row: Row, features: Tensor, final_hidden: Tensor, objective: Objective, totals: Denominators
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The row's share of the step's loss, and figures that add up over the step's rows."""
        drafter, vocabulary, device = self.drafter, self._vocabulary, features.device
        proposals = drafter.config.proposals
        valid = upload(row.valid(proposals), device)
        previous, labels = (upload(row.input_ids[row.slot_indices(proposals, shift)], device) for shift in (0, 1))

        hidden = drafter(row, features, vocabulary)
        inputs = drafter.head_input(hidden, previous, vocabulary)
        head = self._head(inputs, row, final_hidden, vocabulary, objective, totals, drafter.candidates)

        loss, terms = head.loss, dict(head.terms)
        for name, per_slot in drafter.own_losses(Slots(hidden, previous, labels, head)).items():
            term = (per_slot * objective.decay_weights(valid)).sum() / totals.decay
            loss, terms[name] = loss + objective.own_terms.get(name, 1.0) * term, term.detach()
        return loss, {
            "loss": loss.detach(),
            **{f"loss_{name}": term for name, term in terms.items()},
            "overlap": head.overlap.sum(0),
            "survival": head.overlap.cumprod(1).sum(0),
            "valid": valid.sum(0),
        }
