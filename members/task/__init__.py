"""What members predict, and the loss that they train on. A new loss is a new `Task` here."""

from analysis.io.errors import InputError
from members.data.base import DataInfo
from members.specs import TASK_NAMES
from members.task.base import Task
from members.task.classification import CrossEntropy
from members.task.multilabel import BinaryCrossEntropy
from members.task.regression import Gaussian, SquaredError

__all__ = ["BinaryCrossEntropy", "CrossEntropy", "Gaussian", "SquaredError", "Task", "make_task"]


def make_task(info: DataInfo, loss: str = "auto", label_smoothing: float = 0.0) -> Task:
    """The task that `objective.loss` names for this data."""
    if loss not in TASK_NAMES:
        raise InputError(f"The loss '{loss}' is unknown. If a newer Ensemblage stored it, upgrade.")
    if info.task == "regression":
        return Gaussian(info) if loss == "gaussian" else SquaredError(info)
    if loss == "gaussian":
        raise InputError(f"objective.loss=gaussian is for regression, but the task is {info.task}.")
    if info.task == "multilabel":
        return BinaryCrossEntropy(info, label_smoothing)
    return CrossEntropy(info, label_smoothing)
