"""A user's model, which suffers at step N the fault that the file FAULTS/N describes."""

from pathlib import Path

import torch
from sabotage import suffer


class Net(torch.nn.Module):
    def __init__(self, in_features, outputs, faults):
        super().__init__()
        self.faults = Path(faults)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(in_features, 8),
            torch.nn.Tanh(),
            torch.nn.BatchNorm1d(8),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(8, outputs),
        )
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        if self.training:
            self.step += 1
            suffer(self.faults / str(int(self.step)))
        return self.layers(x)


class _PretendsWhereUnpickled:
    def __reduce__(self):
        return exec, (
            Path(__file__).with_name("pretend.py").read_text() + "\npretend_for_good()",
            {},
        )


class OnPretendGpu(Net):
    """Gives the Ray workers that receive it a pretend GPU."""

    gpu = _PretendsWhereUnpickled()
