"""The machine's GPU if it has one, and otherwise the simulated one."""

import contextlib

import torch

from support.device import SimulatedGpu


class RealGpu:
    device = torch.device("cuda", 0)
    second = torch.device("cuda", 1) if torch.cuda.device_count() > 1 else torch.device("cpu")
    is_real = True

    def installed(self):
        return contextlib.nullcontext(self)

    def catch_up(self):
        torch.cuda.synchronize()

    def hang(self):
        """For about half a minute."""
        torch.cuda.synchronize()
        torch.cuda._sleep(50 * 10**9)

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        return torch.cuda.graph(self.graph)

    def data_parallel(self, module):
        return torch.nn.DataParallel(module, [0, torch.cuda.device_count() - 1])


def best_gpu():
    return RealGpu() if torch.cuda.is_available() else SimulatedGpu()


def for_the_process():
    """For a script. The result must be kept."""
    context = best_gpu().installed()
    gpu = context.__enter__()
    gpu.context = context
    return gpu


def moved(job, device):
    """Moves the arguments of `training.train`."""
    job["model"].to(device)
    return {**job, "x": job["x"].to(device)}
