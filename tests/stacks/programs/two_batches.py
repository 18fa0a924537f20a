"""Under `--batches 2`, accelerate, Trainer and Lightning get through two epochs, validation, saving and resuming."""

import collections

import accelerate
import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

calls = collections.Counter()


class Samples(Dataset):
    def __len__(self):
        return 100_003

    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 1e5), "labels": index % 2}


class Network(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x, labels):
        calls["training" if self.training else "validation"] += 1
        scores = self.layer(x)
        return {"loss": nn.functional.cross_entropy(scores, labels), "logits": scores}

    def training_step(self, batch, index):
        return self(**batch)["loss"]

    def validation_step(self, batch, index):
        self.log("loss", self(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def expect(training, validation):
    assert calls == {"training": training, "validation": validation}, calls
    calls.clear()


def loader():
    return DataLoader(Samples(), batch_size=8)


for dispatch in (False, True):
    accelerator = accelerate.Accelerator(
        dataloader_config=accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    )
    model = Network()
    model, optimizer, batches = accelerator.prepare(model, model.configure_optimizers(), loader())
    for _ in range(2):
        model.train()
        for batch in batches:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
        model.eval()
        with torch.no_grad():
            labels = [accelerator.gather_for_metrics(model(**batch)["logits"]) for batch in batches]
        assert all(len(each) for each in labels)
    expect(2 * len(batches), 2 * len(batches))

for epochs, resume in ((2, None), (3, True)):
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=epochs,
        eval_strategy="epoch",
        save_strategy="epoch",
        gradient_accumulation_steps=4,
        label_names=["labels"],
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Network(), arguments, train_dataset=Samples(), eval_dataset=Samples())
    trainer.train(resume)
expect(6, 6)

for epochs, checkpoint in ((2, None), (3, "last.ckpt")):
    trainer = lightning.Trainer(
        devices=2, max_epochs=epochs, num_sanity_val_steps=0, logger=False, enable_progress_bar=False
    )
    trainer.fit(Network(), loader(), loader(), ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
expect(6, 6)
print("finished")
