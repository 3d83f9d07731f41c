"""The learning rate of each step."""

import math

from orchestrator.config.schema import TrainSettings
from orchestrator.training.step_plan import StepPlan


def lr_schedule(settings: TrainSettings, steps_per_epoch: int, step: float) -> float:
    """The factor on every member's learning rate. Under a time limit, `step` may be fractional."""
    total, warmup = (
        settings.epochs * steps_per_epoch,
        round(settings.warmup_epochs * steps_per_epoch),
    )
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if settings.schedule == "linear":
        return (total - step) / (total - warmup)
    if settings.schedule == "step":
        return settings.decay ** sum(step >= round(at * total) for at in settings.milestones)
    return 1.0


def planned_lr(
    settings: TrainSettings, steps_per_epoch: int, step: int, plan: StepPlan | None
) -> float:
    """The same for a run that may have a plan, which says where in the schedule each step lies."""
    return lr_schedule(settings, steps_per_epoch, step if plan is None else plan.position_at(step))
