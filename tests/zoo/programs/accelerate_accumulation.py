"""Accelerate, with bfloat16, accumulated gradients, and a checkpoint that is saved and loaded."""

import _marks
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(accelerator, model, optimizer, loader, schedule):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def main():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    x = torch.randn(112, 8)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    train(accelerator, model, optimizer, loader, schedule)
    accelerator.save_state("checkpoint")
    _marks.phase("trained")
    accelerator.load_state("checkpoint")
    train(accelerator, model, optimizer, loader, schedule)
    _marks.result("weights", accelerator.get_state_dict(model))
    _marks.phase("resumed")
    accelerator.free_memory()


set_seed(0)
main()
_marks.phase("dropped")
