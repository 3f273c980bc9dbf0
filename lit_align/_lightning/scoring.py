"""The policy and its reference where they run, ready to score batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lit_align._core.batch import Batch, Row, Side
from lit_align._core.errors import UserError
from lit_align._core.ranks import on_all_ranks
from lit_align._models.placement import Placement
from lit_align._objective.anchor import drift
from lit_align._objective.scores import BatchScores, rows_with, scores_of_rows
from lit_align._reference.frozen_model import FILLER
from lit_align._reference.reference import Reference
from lit_align._scoring import Scorer
from lit_align._scoring.check import probe


@dataclass(frozen=True)
class Scoring:
    """The models of a run that has started, with the scoring path that proved itself on the policy."""

    policy: nn.Module
    scorer: Scorer
    reference: Reference
    sides: tuple[Side, ...]
    placement: Placement

    def score(self, batch: Batch, rows: Sequence[Row], unrated: Sequence[Row] | None = None) -> BatchScores:
        """Return the scores of a batch's `rows`, which say whose partners count. All ranks must call this together.

        With a list of `unrated` turns, even an empty one, the scores hold the anchor's sum over those and the rows.
        """
        begins_step = not (batch.micro_step and batch.micro_step.continues_step)
        if begins_step and self.scorer.features:  # those are of the last step's images
            self.scorer.features.forget()
            self.reference.forget_images()
        # A look waits for the GPU. So it is taken once a step, until the user's code is known to write to the weights.
        if begins_step or self.reference.changed or self.scorer.device.type == "cpu":
            self.reference.notice_changes()
        requests = {side: [(row.prompt, row.side(side)) for row in rows_with(side, rows)] for side in self.sides}
        trained = [request for side in self.sides if side != "partner" for request in requests[side]]
        partners = requests.get("partner", [])

        rated = len(trained)
        trained += [(row.prompt, row.reply) for row in unrated or ()]

        def by_side(by_token: list[Tensor]) -> dict[Side, Tensor]:
            sums = [tokens.sum() for tokens in by_token[:rated] + by_token[len(trained) :]]
            logps = torch.stack(sums) if sums else nothing
            return dict(zip(requests, logps.split([len(side) for side in requests.values()]), strict=True))

        # The reference comes first, so that its memory is free again before the policy's activations pile up.
        reference = None
        if self.reference.needed:
            reference = self.reference.logps(batch, trained + partners, by_token=unrated is not None)
        first_pass = trained or [FILLER]
        second_pass = partners
        if "partner" in self.sides and not partners and self.placement.sharded:
            second_pass = [(first_pass[0][0], FILLER[1])]
        scored = self.scorer.score(self.policy, first_pass, second_pass)
        nothing = scored.main[:0]  # a rank with no rows must still take part in backward
        policy = scored.by_token[: len(trained)] + scored.by_token[len(first_pass) :][: len(partners)]
        ref_logps = {} if reference is None else by_side(reference)
        scores = scores_of_rows(rows, by_side(policy), ref_logps, batch.extra_names)
        anchor = None
        if unrated is not None and reference is not None:
            anchor = drift(*(torch.cat([nothing, *model[: len(trained)]]) for model in (policy, reference)))
        return replace(scores, router_loss=scored.router_loss, anchor=anchor)

    def require_equal_start(self) -> None:
        """Refuse a policy that differs from its own copy before step 1, since every reward would then be wrong."""
        frozen = self.reference.frozen
        if frozen.model is None:
            return
        with frozen.active() as model:
            expected = self.scorer.logps(model, probe(model))
        found = self.scorer.logps(self.policy, probe(self.policy))
        agrees = self.scorer.agree(self.policy, found, expected) or not expected.isfinite().all()
        if not on_all_ranks(agrees, self.scorer.device, self.placement.world_size):
            raise UserError(
                "Before step 1 the policy and its reference give different log-probs, so rewards would not start at "
                "0. Does the model have randomness other than dropout, or weights that its files do not hold?"
            )
