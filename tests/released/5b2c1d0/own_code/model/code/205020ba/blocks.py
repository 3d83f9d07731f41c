from torch import nn


def block(before, after):
    return nn.Sequential(nn.Linear(before, after), nn.BatchNorm1d(after), nn.Tanh())
