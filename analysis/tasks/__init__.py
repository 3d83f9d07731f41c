"""One class for each task. All other code asks these, and never tests a task's name."""

from analysis.io.errors import InputError
from analysis.tasks.base import Task
from analysis.tasks.classification import Classification, Votes
from analysis.tasks.multilabel import Multilabel
from analysis.tasks.regression import Gaussian, Regression

_BY_KIND: dict[str, Task] = {
    each.kind: each
    for each in (
        Classification("probs"),
        Classification("log_probs"),
        Votes("votes"),
        Regression("values"),
        Gaussian("gaussian"),
        Multilabel("multilabel"),
    )
}
_BY_NAME = {_BY_KIND[kind].name: _BY_KIND[kind] for kind in ("log_probs", "values", "multilabel")}
KINDS = tuple(_BY_KIND)


def task_of(kind: str) -> Task:
    """The task whose members give this kind of outputs."""
    return _BY_KIND[kind]


def task_named(name: str, gaussian: bool = False) -> Task:
    """The task of a predictor with these settings."""
    if name not in _BY_NAME:
        raise InputError(f"task is {name!r}, not {' or '.join(_BY_NAME)}.")
    task = _BY_NAME[name]
    return _BY_KIND["gaussian"] if gaussian and isinstance(task, Regression) else task
