"""GPT-2 small. With smaller sizes it keeps its structure: 12 blocks and 148 parameters."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attn_dropout = nn.Dropout(0.1)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_dropout(self.proj(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nn.Module):
    def __init__(self, width=768, heads=12, vocabulary=50257, length=1024):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(12)))
        self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.ln_f(self.blocks(x)))


class Job:
    """Trains it in bfloat16 with fused AdamW and clipping."""

    def __init__(self, device, is_full_size=False):
        torch.manual_seed(0)
        self.model = (Gpt2() if is_full_size else Gpt2(16, 2, 64, 8)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.tokens = torch.randint(64, (8, 1025) if is_full_size else (2, 9)).to(device)

    def step(self, model=None):
        self.optimizer.zero_grad()
        with torch.autocast(self.tokens.device.type, torch.bfloat16):
            logits = (model or self.model)(self.tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1, foreach=True)
        self.optimizer.step()
        return loss
