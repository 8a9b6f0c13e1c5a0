"""Lightning's Trainer fits, validates and resumes an autoencoder, and logs for TensorBoard."""

import _marks
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.encoder, self.decoder = nn.Linear(8, 2 * width), nn.Linear(width, 8)

    def loss_of(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        return nn.functional.mse_loss(self.decoder(code), x) + 0.1 * divergence

    def training_step(self, batch):
        loss = self.loss_of(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.loss_of(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(data, epochs, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    model = Autoencoder()
    loaders = DataLoader(data[:64], 8, shuffle=True), DataLoader(data[64:], 8)
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    _marks.result("metrics", trainer.callback_metrics)
    _marks.result("weights", model.state_dict())
    _marks.phase(f"{epochs} epochs")
    return trainer.checkpoint_callback.best_model_path


def main():
    data = torch.randn(80, 8)
    fit(data, 3, fit(data, 2))


lightning.seed_everything(0)
main()
_marks.phase("dropped")
