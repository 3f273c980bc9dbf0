"""The learning rate of a job that names none. docs/training.md gives the rule, and docs/results.md its evidence."""

import torch
from torch import nn

from lit_align._models.load import empty_model, whole_model
from lit_align._models.settings import ModelSettings
from lit_align._models.sharding import size

RATE = 4e-5  # for a model of 100M parameters, and an epoch of 100 steps
SIZE_EXPONENT = 0.4
STEPS_EXPONENT = 0.5
FEWEST_STEPS = 30  # a shorter epoch gets no higher rate
UNKNOWN_STEPS = 1000  # for a user's own loader
PUBLISHED = (5e-7, 5e-6)  # the range of the recipes for models above 1B parameters
LORA_FACTOR = 10
HIGHEST = 2e-3  # only a tiny model gets here, whose replies a higher rate garbles


def default_rate(settings: ModelSettings, policy: nn.Module | None, steps: int | None) -> float:
    """Return the peak rate for a policy, which need not be loaded yet, and an epoch of so many optimizer steps."""
    if policy is None and isinstance(settings.policy, nn.Module):
        policy = settings.policy
    elif policy is None:
        source, options = whole_model(settings.policy, settings.model_kwargs)
        policy = empty_model(source, **options | {"dtype": torch.float32})
    parameters = sum(size(weight) for name, weight in policy.named_parameters() if "lora_" not in name)
    steps = max(steps or UNKNOWN_STEPS, FEWEST_STEPS)
    rate = RATE * (1e8 / parameters) ** SIZE_EXPONENT * (100 / steps) ** STEPS_EXPONENT
    if parameters > 1e9:
        rate = min(max(rate, PUBLISHED[0]), PUBLISHED[1])
    if settings.adapted:
        rate *= LORA_FACTOR
    return float(f"{min(rate, HIGHEST):.2g}")
