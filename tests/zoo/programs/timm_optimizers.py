"""Each of timm's optimizers trains a small ViT. One wraps another, and one is of second order."""

import _marks
import _optional_torchvision  # noqa: F401
import torch
from timm.layers import set_fused_attn
from timm.loss import LabelSmoothingCrossEntropy
from timm.models.vision_transformer import VisionTransformer
from timm.optim import create_optimizer_v2

OPTIMIZERS = [
    "lamb",
    "lion",
    "adafactor",
    "adamp",
    "madgrad",
    "muon",
    "lookahead_adamw",
    "adahessian",
]


def train(name):
    model = VisionTransformer(
        img_size=8, patch_size=4, num_classes=3, embed_dim=16, depth=1, num_heads=2
    )
    optimizer = create_optimizer_v2(model, name, lr=1e-3, weight_decay=0.01)
    criterion = LabelSmoothingCrossEntropy()
    for images in torch.randn(7, 4, 3, 8, 8):
        optimizer.zero_grad()
        loss = criterion(model(images), torch.randint(3, (4,)))
        loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
        optimizer.step()
    optimizer.zero_grad()
    _marks.result(name, model.state_dict())


set_fused_attn(False)  # The fused kernel has no second derivative.
torch.manual_seed(0)
for name in OPTIMIZERS:
    train(name)
    _marks.phase(name)
