"""Lightning's DDP and FSDP reach the weights that one CPU process does. It starts its second rank itself.

The program ends in a bug of its own, which must be blamed on its line and not on the library's.
"""

import copy

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
start, data = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(8, 4)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = copy.deepcopy(start)

    def training_step(self, batch, index):
        assert batch.device == torch.device("cuda", self.local_rank)
        loss = self.network(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


reference = Model()
for _ in range(3):
    reference.zero_grad()
    reference.network(data).square().mean().backward()
    reference.configure_optimizers().step()

sharded = FSDPStrategy(auto_wrap_policy={nn.Linear}, activation_checkpointing_policy={nn.Linear})
for strategy, precision, tolerance in (("ddp", "32", 1e-5), ("ddp", "16-mixed", 1e-3), (sharded, "32", 1e-5)):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="gpu", devices=2, strategy=strategy, precision=precision, max_epochs=3, **quiet
    )
    trainer.fit(Model(), DataLoader(data, batch_size=4, shuffle=True, pin_memory=True))
    trainer.save_checkpoint("last.ckpt")
    weights = torch.load("last.ckpt", map_location="cpu")["state_dict"]
    torch.testing.assert_close(weights, reference.state_dict(), atol=tolerance, rtol=0)
    trainer.strategy.barrier()
print("finished", flush=True)


class Noisy(Model):
    def training_step(self, batch, index):
        noise = torch.randn(batch.shape)  # finding: factory-without-device
        return super().training_step(batch + noise, index)


lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Noisy(), DataLoader(data))
