"""Warns of keys that the rest of the config leaves without effect, or that are not stored."""

from collections.abc import Iterator

from analysis.io.redaction import redact_values
from members.settings import Section
from members.specs import TARGET_FORMS
from orchestrator.config.files import flatten
from orchestrator.config.schema import LORA_KEYS, Config
from orchestrator.config.sweep import SweepSettings

_ON_RAY = ("address", "exchange", "ports", "workers_per_member")


def unused_key_warnings(config: Config, task: str, is_sweep: bool) -> list[str]:
    """For a config whose `auto` and unset keys are resolved. A key at its default is not set."""
    swept = set(config.sweep.space) if is_sweep else set()
    warnings = [
        f"{prefix}{name} has no effect {reason}."
        for prefix, section, names, reason, remedies in _without_effect(config, task, is_sweep)
        for name in names
        if not swept & set(remedies) and (prefix + name in swept or _is_set(section, name))
    ]
    if not is_sweep and config.sweep != SweepSettings():
        warnings.append("The sweep section has no effect on train. Use ensemblage sweep.")
    return warnings


def secret_warnings(config: Config) -> list[str]:
    """For the passwords that a model's arguments hold, since loading it calls the factory again."""
    in_arguments = [
        f"The password or token in {key} is not stored, so the model must load without it. Have "
        "its code take that from the environment."
        for key, value in flatten(config.ensemble.model_dump(), "ensemble.").items()
        if ".model_args." in key and redact_values(value) != value
    ]
    in_space = [
        f"sweep.space.{key} holds a password or token, and a sweep stores and shows its points as "
        "they are. Take it from the environment."
        for key, values in config.sweep.model_dump()["space"].items()
        if redact_values(values) != values
    ]
    return in_arguments + in_space


def _without_effect(
    config: Config, task: str, is_sweep: bool
) -> Iterator[tuple[str, Section, tuple[str, ...], str, tuple[str, ...]]]:
    """A section's prefix, the section, its idle keys, why, and the keys that could change that."""
    ensemble, objective, train = config.ensemble, config.objective, config.train
    for place, kind in enumerate(config.model_sections()):
        prefix = f"ensemble.members.{place}." if ensemble.members else "ensemble."
        if kind.finetune != "lora":
            yield prefix, kind, LORA_KEYS, f"without {prefix}finetune=lora", (f"{prefix}finetune",)
    if train.schedule != "step":
        reason = "without train.schedule=step"
        yield "train.", train, ("milestones", "decay"), reason, ("train.schedule",)
    is_squared = not TARGET_FORMS[task].has_probabilities and objective.loss != "gaussian"
    if is_squared and "measure" not in objective.own_functions():
        reason = "on squared loss, whose diversity is the variance"
        yield "objective.", objective, ("measure",), reason, ("objective.loss", "objective.measure")
    elif objective.diversity == 0:
        reason = "at objective.diversity=0"
        yield "objective.", objective, ("measure",), reason, ("objective.diversity",)
    if ensemble.size == 1 and objective.diversity != 0:
        yield "objective.", objective, ("diversity",), "on one member", ("ensemble.size",)
    if objective.unlabelled_diversity == 0:
        key = "objective.unlabelled_diversity"
        yield "data.", config.data, ("unlabelled",), f"at {key}=0", (key,)
    if is_sweep and not config.sweep.asha:
        yield "sweep.", config.sweep, ("reduction",), "without sweep.asha=true", ()
    if not is_sweep and not config.cluster.workers:
        yield "cluster.", config.cluster, _ON_RAY, "without cluster.workers", ()


def _is_set(section: Section, name: str) -> bool:
    return bool(getattr(section, name) != type(section).model_fields[name].default)
