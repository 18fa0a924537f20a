# says: Dropout was switched off
# says: had 8 samples and not 4
import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 2))

    def training_step(self, batch):
        return F.mse_loss(self.layers(batch[:, :6]), batch[:, 6:])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


rows = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="gpu", devices=-1, max_epochs=2, gradient_clip_val=0.5, **quiet)
trainer.fit(Model(), DataLoader(rows[:32], batch_size=4, shuffle=True), DataLoader(rows[32:], batch_size=4))
