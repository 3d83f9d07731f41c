from blocks import block
from torch import nn


class Net(nn.Module):
    def __init__(self, in_features, outputs, width):
        super().__init__()
        self.body, self.head = block(in_features, width), nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.body(x))
