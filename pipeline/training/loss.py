"""One micro-batch's forward pass: from the target's hidden states to a loss."""

from collections.abc import Callable

from torch import Tensor, nn

from pipeline.blocks import Ints, MicroBatch, upload
from pipeline.drafters.backbone import Drafter, Slots
from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadOutput
from pipeline.losses.terms import Denominators, Objective
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.frequent_head import FrequentHead


class MicroBatchLoss(nn.Module):
    """The module that DeepSpeed wraps. Its parameters are the drafter's, and every micro-batch reaches them all."""

    def __init__(
        self,
        drafter: Drafter,
        vocabulary: Vocabulary,
        head: Callable[..., HeadOutput] = fused_head,
        frequent_tokens: Ints | None = None,
    ) -> None:
        super().__init__()
        self.drafter = drafter
        self._vocabulary = vocabulary
        self._head = head
        self._frequent = None if frequent_tokens is None else FrequentHead(frequent_tokens, vocabulary)

    def forward(
        self,
        batch: MicroBatch,
        features: Tensor,
        final_hidden: Tensor,
        objective: Objective,
        totals: Denominators,
        whole_head: bool = True,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this micro-batch's share of the step's loss, and metrics that add up over the step."""
        drafter = self.drafter
        vocabulary = self._vocabulary
        device = features.device
        proposals = drafter.config.proposals
        valid = upload(batch.valid(proposals), device)
        previous = upload(batch.input_ids[batch.slot_indices(proposals)], device)
        labels = upload(batch.input_ids[batch.slot_indices(proposals, shift=1)], device)

        hidden = drafter(batch, features, vocabulary)
        inputs = drafter.head_input(hidden, previous, vocabulary)
        rest = (objective, totals, drafter.candidates)
        frequent = self._frequent
        if whole_head or frequent is None:
            head = self._head(inputs, batch, final_hidden, vocabulary, *rest)
        else:
            head = frequent.widened(
                self._head(*frequent.narrowed(inputs, batch), final_hidden, frequent.vocabulary, *rest)
            )

        loss = head.loss
        terms = dict(head.terms)
        for name, per_slot in drafter.own_losses(Slots(hidden, previous, labels, head)).items():
            term = (per_slot * objective.decay_weights(valid)).sum() / totals.decay
            loss = loss + objective.own_terms.get(name, 1.0) * term
            terms[name] = term.detach()
        return loss, {
            "loss": loss.detach(),
            **{f"loss_{name}": term for name, term in terms.items()},
            "overlap": head.overlap.sum(0),
            "survival": head.overlap.cumprod(1).sum(0),
            "valid": valid.sum(0),
        }
