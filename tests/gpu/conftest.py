"""These tests need neither Ray nor MLflow. Without a CUDA device they run on a pretend one."""

import pytest
import torch

from tests.gpu.pretend import pretend_gpu


@pytest.fixture(autouse=True)
def gpu(request):
    """The pretend device's counts, or None on a real one."""
    if torch.cuda.is_available():
        yield None
        return
    if request.config.getoption("--require-gpu"):
        pytest.exit("torch finds no GPU here.", returncode=1)
    with pretend_gpu() as counts:
        yield counts
