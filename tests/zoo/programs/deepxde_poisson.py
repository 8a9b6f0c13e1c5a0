"""DeepXDE solves Poisson's equation through second derivatives: with Adam, and then L-BFGS."""

import os

import _marks
import numpy as np
import torch

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde


def residual(x, u):
    return dde.grad.hessian(u, x) + np.pi**2 * torch.sin(np.pi * x)


def main():
    interval = dde.geometry.Interval(-1, 1)
    ends = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)
    data = dde.data.PDE(interval, residual, ends, num_domain=24, num_boundary=2, num_test=32)
    model = dde.Model(data, dde.nn.FNN([1, 16, 16, 1], "tanh", "Glorot uniform"))
    model.compile("adam", lr=0.005)
    history, _ = model.train(iterations=40, display_every=20)
    _marks.result("losses", history.loss_train)
    _marks.phase("Adam")
    dde.optimizers.set_LBFGS_options(maxiter=15)
    model.compile("L-BFGS")
    model.train()
    _marks.phase("L-BFGS")
    points = interval.uniform_points(20)
    _marks.result("solution", model.predict(points))
    _marks.result("residual", model.predict(points, operator=residual))
    _marks.phase("predicted")


dde.config.set_random_seed(0)
main()
_marks.phase("dropped")
