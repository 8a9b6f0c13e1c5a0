"""These tests run on the machine's GPU, or else on the simulated one. They need no TensorBoard."""

import textwrap

import pytest

from support.gpu import best_gpu
from support.sandbox import REPO


@pytest.fixture
def gpu(writer):
    with best_gpu().installed() as installed:
        yield installed
        writer.close()


@pytest.fixture
def script(box):
    """Starts a job in which `gpu` is the GPU, and `device` its device."""
    path = ":".join(filter(None, [str(REPO / "tests"), box.env.get("PYTHONPATH")]))
    prelude = (
        "import time, torch; from torch import nn; from support.training import *; "
        "from support.gpu import for_the_process; gpu = for_the_process(); device = gpu.device\n"
    )
    return lambda code: box.start(prelude + textwrap.dedent(code), {"PYTHONPATH": path})
