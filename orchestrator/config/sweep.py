"""The config's `sweep:` section. Imports nothing heavy, so a config error answers at once."""

import math
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from members.settings import Section

MAX_POINTS = 10_000
_DEFAULT_SAMPLES = 20
_RANGE_WORDS = {"low", "high", "log"}


class SweepSettings(Section):
    space: dict[str, Any] = Field(
        default={},
        description="What to try, by config key: a list, or a range such as `{low: 1e-5, high: "
        "1e-2, log: true}`. Unset: `objective.diversity` 0, 0.5 and 1.",
    )
    seeds: int = Field(
        default=1, ge=1, le=100, description="Trials per point, with seeds from `seed` upwards."
    )
    search: Literal["auto", "grid", "random", "optuna"] = Field(
        default="auto",
        description="How points are picked. `auto` is `random` given a range or `sweep.samples`, "
        "otherwise `grid`.",
    )
    samples: int | None = Field(
        default=None,
        ge=1,
        le=MAX_POINTS,
        description=f"Points that `random` or `optuna` tries. Unset: {_DEFAULT_SAMPLES}.",
    )
    asha: bool = Field(default=False, description="Stop points early that trail on validation.")
    grace: int | None = Field(
        default=None,
        ge=1,
        description="For ASHA: epochs before the first comparison. Unset: a ninth of the epochs.",
    )
    reduction: int = Field(
        default=3,
        ge=2,
        description="For ASHA: one point in this many goes on, for this many times the epochs.",
    )
    budget: float | None = Field(
        default=None, gt=0, description="Seconds of training for the search and its control."
    )
    concurrency: int | None = Field(
        default=None, ge=1, description="Most trials or packs at once. Unset: as many as fit."
    )
    pack: Literal["auto"] | int = Field(
        default="auto",
        description="Most trials in one [stack](sweeps.md#packs); 1 turns packing off. `auto` goes "
        "by the device's memory.",
    )

    @field_validator("pack", mode="before")
    @classmethod
    def _auto_or_count(cls, value: Any) -> Any:
        if value != "auto" and not (type(value) is int and value >= 1):
            raise ValueError("should be auto, or a whole number from 1")
        return value

    @field_validator("space", mode="before")
    @classmethod
    def _dotted_and_checked(cls, space: Any) -> Any:
        if space is None:
            return {}
        return dict(_dimensions(space, "")) if isinstance(space, dict) else space

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        ranges = [key for key, values in self.space.items() if isinstance(values, dict)]
        if self.search == "grid" and ranges:
            raise ValueError(f"sweep.search=grid needs lists, but {ranges[0]} is a range.")
        if self.search == "grid" and self.samples is not None:
            raise ValueError("sweep.samples is for random or optuna; a grid tries every point.")
        if self.grace is not None and not self.asha:
            raise ValueError("sweep.grace needs sweep.asha=true.")
        return self

    @property
    def strategy(self) -> str:
        if self.search != "auto":
            return self.search
        has_range = any(isinstance(values, dict) for values in self.space.values())
        return "random" if has_range or self.samples else "grid"

    @property
    def sample_count(self) -> int:
        return self.samples or _DEFAULT_SAMPLES


def _dimensions(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, values in tree.items():
        key = f"{prefix}{name}"
        if isinstance(values, list) and values:
            yield key, values
        elif isinstance(values, dict) and (values.keys() & {"low", "high"}):
            yield key, _checked_range(key, values)
        elif isinstance(values, dict) and any(isinstance(v, list | dict) for v in values.values()):
            yield from _dimensions(values, f"{key}.")
        elif values is not None:
            raise ValueError(
                f"sweep.space: {key} is {values!r:.60}. Write a list such as [2, 4, 8], or a range "
                "such as {low: 1e-5, high: 1e-2, log: true}."
            )


def _checked_range(key: str, given: dict[Any, Any]) -> dict[str, Any]:
    low, high, log = given.get("low"), given.get("high"), given.get("log", False)
    problem = None
    if given.keys() - _RANGE_WORDS or not isinstance(log, bool):
        problem = "takes only low, high and log: true"
    elif not (_is_number(low) and _is_number(high) and given["low"] < given["high"]):
        problem = "needs two numbers, low below high"
    elif log and given["low"] <= 0:
        problem = "needs low above 0 to be logarithmic"
    if problem:
        raise ValueError(f"sweep.space: the range of {key} {problem}.")
    return {"low": low, "high": high, "log": log}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf
