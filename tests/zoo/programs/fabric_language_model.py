"""Lightning Fabric trains a causal Transformer in mixed precision, and then generates from it."""

import _marks
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(24, 16), nn.Linear(16, 24)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.block(self.embedding(tokens), mask, is_causal=True))


def train(fabric, model, optimizer):
    texts = (torch.randint(24, (64, 1)) + torch.arange(9)) % 24
    for index, text in enumerate(fabric.setup_dataloaders(DataLoader(texts, 4, shuffle=True))):
        is_accumulating = index % 2 == 0
        with fabric.no_backward_sync(model, enabled=is_accumulating):
            fabric.backward(nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]))
        if not is_accumulating:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def generate(model):
    tokens = torch.zeros(1, 1, dtype=torch.long)
    for _ in range(8):
        tokens = torch.cat([tokens, model(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
    return tokens


def main():
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    with fabric.init_module():
        model = LanguageModel()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    train(fabric, model, optimizer)
    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})
    _marks.result("weights", fabric.load("last.ckpt")["model"])
    _marks.phase("trained")
    _marks.result("text", generate(model.eval()))
    _marks.phase("generated")


lightning.seed_everything(0)
main()
_marks.phase("dropped")
