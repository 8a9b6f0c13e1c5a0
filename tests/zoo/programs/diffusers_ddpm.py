"""Diffusers trains a small U-Net to predict noise, and samples from an average of its weights."""

import _marks
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel


def train(unet, noising, average):
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, 6)
    for images in torch.rand(6, 4, 1, 8, 8) * 2 - 1:
        noise = torch.randn_like(images)
        times = torch.randint(noising.config.num_train_timesteps, (len(images),))
        predicted = unet(noising.add_noise(images, noise, times), times).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.step(unet.parameters())


def main():
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    noising, average = DDPMScheduler(num_train_timesteps=50), EMAModel(unet.parameters())
    train(unet, noising, average)
    _marks.result("weights", unet.state_dict())
    _marks.phase("trained")
    average.copy_to(unet.parameters())
    pipeline = DDPMPipeline(unet.eval(), noising)
    _marks.result("images", pipeline(batch_size=2, num_inference_steps=5, output_type="np").images)
    _marks.phase("sampled")


torch.manual_seed(0)
main()
_marks.phase("dropped")
