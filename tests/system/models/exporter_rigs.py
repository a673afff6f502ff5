"""A small model whose middle layer a test replaces, and its data."""

import torch
from torch import nn
from torch.nn import functional


class Three(nn.Module):
    """Three linear layers, of which `middle` calls the second."""

    def __init__(self, middle=lambda model, x: model.layers[1](x)):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.middle = middle

    def forward(self, x, y):
        hidden = self.middle(self, self.layers[0](x).tanh())
        return functional.cross_entropy(self.layers[2](hidden), y)


def rows():
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(6, (10,), generator=generator)
    labels[:3] = -100
    return {"x": torch.randn(10, 6, generator=generator), "y": labels}


def after(function):
    return lambda model, x: function(model.layers[1](x))
