import pytest

from orchestrator.config.files import load_config
from orchestrator.sweep.api import plan


@pytest.fixture
def space_of():
    def space_of(space, others=None, **sweep):
        config = {"data.source": "digits", "sweep": {"space": space, **sweep}}
        return plan(load_config(config, others))[1]

    return space_of
