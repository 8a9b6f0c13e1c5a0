"""A hand-written causal attention block is compiled as one graph."""

import _marks
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.mixer, self.head = nn.Linear(8, 24), nn.Linear(8, 12)
        self.register_buffer("future", torch.ones(5, 5, dtype=torch.bool).triu(1))

    def forward(self, tokens):
        x = self.embedding(tokens)
        query, key, value = self.mixer(x).chunk(3, -1)
        scores = query @ key.mT / 8**0.5
        shares = scores.masked_fill(self.future, -torch.inf).softmax(-1)
        x = x + shares @ value
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.head(x * scale)


def main():
    model = Model()
    model.compile(backend="aot_eager", fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for text in torch.randint(12, (8, 4, 6)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]).backward()
        optimizer.step()
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
