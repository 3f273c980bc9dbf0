"""What an AlignmentModule tells our callbacks and commands about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lit_align._checkpoint.format import Validation
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings


@dataclass(frozen=True)
class RunState:
    """A module's state at one moment, to be read and never changed."""

    settings: ModelSettings
    placement: Placement
    trained: bool  # since the module was made, or its checkpoint was loaded
    trained_with: dict[str, Any]  # the settings that made today's weights
    anchor: float  # its weight in this run
    hold_out: Mapping[str, Any] | None  # how the run behind the weights divided its data, if there was a run
    validation: Validation  # of today's weights
    reference_changed: bool  # by the user's code
    scoring_path: str | None  # once the run has started
    load_start: Callable[[torch.device, torch.dtype], nn.Module]  # a whole copy of the untrained policy
