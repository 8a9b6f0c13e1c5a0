"""A norm inside the model and a loss outside it are Functions, with derivatives by hand."""

import _marks
import torch
from torch import nn


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        y = x * scale
        context.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(context, gradient):
        y, scale = context.saved_tensors
        along = (gradient * y).mean(-1, keepdim=True)
        return (gradient - y * along) * scale


class LogCosh(torch.autograd.Function):
    @staticmethod
    def forward(context, error):
        slope = error.tanh()
        context.save_for_backward(slope)
        return error.cosh().log()

    @staticmethod
    def backward(context, gradient):
        (slope,) = context.saved_tensors
        return gradient * slope


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(6, 12), nn.Linear(12, 2)

    def forward(self, x):
        hidden = Norm.apply(self.hidden(x))
        return self.head(hidden.relu())


def main():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for x in torch.randn(8, 16, 6):
        optimizer.zero_grad()
        loss = LogCosh.apply(model(x) - x[:, :2]).mean()
        loss.backward()
        optimizer.step()
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
