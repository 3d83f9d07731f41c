from typing import Any

from pydantic import Field

from members.settings import Section


class SweepSettings(Section):
    space: dict[str, Any] = Field(default={}, description="Values to try, by config key.")
    seeds: int = Field(default=1, ge=1, description="Runs per point.")
