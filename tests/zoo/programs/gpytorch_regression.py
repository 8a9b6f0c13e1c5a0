"""GPyTorch fits an exact Gaussian process. Its modules return distributions and lazy matrices."""

import _marks
import gpytorch
import torch


class Process(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def fit(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    for _ in range(12):
        optimizer.zero_grad()
        loss = -evidence(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    x = torch.linspace(0, 1, 40)
    y = torch.sin(6 * x) + 0.1 * torch.randn(40)
    model = Process(x, y)
    _marks.result("by Cholesky", fit(model, x, y))
    with gpytorch.settings.max_cholesky_size(0):
        _marks.result("by conjugate gradients", fit(model, x, y))
    _marks.phase("fitted")
    model.eval()
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        predicted = model.likelihood(model(torch.rand(15)))
        _marks.result("predicted", [predicted.mean, predicted.variance])
    _marks.phase("predicted")


torch.manual_seed(0)
main()
_marks.phase("dropped")
