"""Pyro fits a Bayesian regression by SVI, with an optimizer for each parameter, and by NUTS."""

import _marks
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](2, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        self.linear.bias = PyroSample(dist.Normal(0.0, 1.0).expand([1]).to_event(1))

    def forward(self, x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
        mean = self.linear(x).squeeze(-1)
        with pyro.plate("data", len(x)):
            return pyro.sample("y", dist.Normal(mean, noise), obs=y)


def main():
    x = torch.randn(20, 2)
    y = x @ torch.tensor([1.0, -0.5]) + 0.5 * torch.randn(20)
    model = Regression()
    guide = AutoNormal(model)
    inference = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05}), Trace_ELBO())
    _marks.result("losses", [inference.step(x, y) for _ in range(25)])
    _marks.phase("fitted")
    _marks.result("predictive", Predictive(model, guide=guide, num_samples=10)(x))
    _marks.phase("predicted")
    kernel = NUTS(model, step_size=0.05, adapt_step_size=False, max_tree_depth=3)
    chain = MCMC(kernel, num_samples=6, warmup_steps=2, disable_progbar=True)
    chain.run(x, y)
    _marks.result("chain", chain.get_samples())
    _marks.phase("sampled")


pyro.set_rng_seed(0)
main()
pyro.clear_param_store()
_marks.phase("dropped")
