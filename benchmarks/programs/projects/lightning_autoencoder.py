"""An autoencoder under Lightning's Trainer, with validation and checkpoints."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 64))

    def forward(self, images):
        return self.decoder(self.encoder(images))

    def training_step(self, images):
        loss = nn.functional.mse_loss(self(images), images)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, images):
        self.log("validation_loss", nn.functional.mse_loss(self(images), images))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


lightning.seed_everything(0)
training = DataLoader(torch.rand(48, 64), batch_size=16, shuffle=True)
validation = DataLoader(torch.rand(16, 64), batch_size=16)
lightning.Trainer(max_epochs=1, accelerator="cpu").fit(
    torch.compile(Autoencoder()), training, validation
)
