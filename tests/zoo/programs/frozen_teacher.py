"""A student learns from a frozen teacher, on the features of a frozen encoder."""

import _marks
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Encoder(nn.Linear):
    def forward(self, x):
        features = super().forward(x)
        length = features.norm(dim=-1, keepdim=True)
        return features / length


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(12, 24), nn.Linear(24, 4)

    def forward(self, features):
        hidden = nn.functional.gelu(self.hidden(features))
        return self.head(hidden)


def augment(x):
    noise = 0.1 * torch.randn_like(x)
    return (x - x.mean(0)) / x.std(0) + noise


def main():
    encoder, teacher = Encoder(6, 12).requires_grad_(False).eval(), Teacher().eval()
    student = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(student.parameters(), 0.01)
    for x, y in DataLoader(TensorDataset(torch.randn(80, 6), torch.randint(4, (80,))), 8):
        features = encoder(augment(x))
        with torch.no_grad():
            targets = (teacher(features) / 2).softmax(-1)
        logits = student(features)
        soft = nn.functional.kl_div((logits / 2).log_softmax(-1), targets, reduction="batchmean")
        loss = soft + nn.functional.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    _marks.result("weights", student.state_dict())
    _marks.phase("trained")


torch.manual_seed(0)
main()
_marks.phase("dropped")
