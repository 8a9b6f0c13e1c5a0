"""Between phases a model is built lazily, gets a new head, is pruned, reloaded and converted."""

import _marks
import torch
from torch import nn
from torch.nn.utils import prune


def train(model, optimizer, phase):
    for x in torch.randn(4, 16, 6, dtype=model[2].weight.dtype):
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()
    _marks.result(phase, model.state_dict())


def main():
    model = nn.Sequential(nn.LazyLinear(12), nn.ReLU(), nn.Linear(12, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    train(model, optimizer, "lazy")
    _marks.phase("lazy")

    model[2] = nn.Linear(12, 5)
    optimizer.param_groups[0]["params"] = list(model[0].parameters())
    optimizer.state.clear()
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.05})
    train(model, optimizer, "new head")
    _marks.phase("new head")

    prune.l1_unstructured(model[0], "weight", amount=0.3)
    train(model, optimizer, "pruned")
    prune.remove(model[0], "weight")
    _marks.phase("pruned")

    model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()}, assign=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, optimizer, "assigned")
    _marks.phase("assigned")

    # A swap refuses a tensor that has a weak reference or a second owner.
    torch.__future__.set_swap_module_params_on_conversion(True)
    train(model.double(), optimizer, "swapped")
    _marks.phase("swapped")


torch.manual_seed(0)
main()
_marks.phase("dropped")
