"""The policy and its reference where they run, ready to score batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lit_align._core.batch import Batch, Row, Side
from lit_align._core.errors import UserError
from lit_align._core.ranks import on_all_ranks
from lit_align._models.placement import Placement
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

    def score(self, batch: Batch, rows: Sequence[Row]) -> BatchScores:
        """Return the scores of a batch's `rows`, which say whose partners count. All ranks must call this together."""
        begins_step = not (batch.micro_step and batch.micro_step.continues_step)
        if begins_step:
            self.forget_images()
        # A look waits for the GPU. So it is taken once a step, until the user's code is known to write to the weights.
        if begins_step or self.reference.changed or self.scorer.device.type == "cpu":
            self.reference.notice_changes()
        requests = {side: [(row.prompt, row.side(side)) for row in rows_with(side, rows)] for side in self.sides}
        trained = [request for side in self.sides if side != "partner" for request in requests[side]]
        partners = requests.get("partner", [])

        def by_side(logps: Tensor) -> dict[Side, Tensor]:
            return dict(zip(requests, logps.split([len(side) for side in requests.values()]), strict=True))

        # The reference comes first, so that its memory is free again before the policy's activations pile up.
        ref_logps = by_side(self.reference.logps(batch, trained + partners)) if self.reference.needed else {}
        first_pass = trained or [FILLER]
        second_pass = partners
        if "partner" in self.sides and not partners and self.placement.sharded:
            second_pass = [(first_pass[0][0], FILLER[1])]
        scored = self.scorer.score(self.policy, first_pass, second_pass)
        logps = by_side(torch.cat([scored.main[: len(trained)], scored.detached[: len(partners)]]))
        return replace(scores_of_rows(rows, logps, ref_logps, batch.extra_names), router_loss=scored.router_loss)

    def forget_images(self) -> None:
        """Let go of the features of the last step's images."""
        if self.scorer.features:
            self.scorer.features.forget()
        self.reference.forget_images()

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
