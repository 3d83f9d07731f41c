"""The learning rate of each step."""

import math

from orchestrator.config.schema import TrainSettings


def lr_schedule(settings: TrainSettings, steps_per_epoch: int, step: int) -> float:
    """The factor on every member's learning rate."""
    total, warmup = (
        settings.epochs * steps_per_epoch,
        round(settings.warmup_epochs * steps_per_epoch),
    )
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if settings.schedule == "linear":
        return (total - step) / (total - warmup)
    if settings.schedule == "step":
        return settings.decay ** sum(step >= round(at * total) for at in settings.milestones)
    return 1.0
