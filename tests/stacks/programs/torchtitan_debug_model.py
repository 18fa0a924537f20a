"""torchtitan's debug Llama learns on two ranks with its defaults: FSDP2, FlexAttention and a CUDA graph."""

import json
import math
import os
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.config import ConfigManager
from torchtitan.tools.logging import init_logger

assets = Path(f"assets{os.environ['RANK']}")
(assets / "data").mkdir(parents=True)
words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(16)}, unk_token="w0"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
words.save(str(assets / "tokenizer.json"))
(assets / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "eos_token": "w2"}))
texts = (json.dumps({"text": "w3 w4 w5 w6 " * (5 + number)}) for number in range(64))
(assets / "data/train.jsonl").write_text("\n".join(texts))

init_logger()
options = f"--module llama3 --config llama3_debugmodel --hf_assets_path {assets} --training.steps 4"
options += f" --dataloader.dataset_path {assets}/data --training.seq_len 128 --training.local_batch_size 1"
trainer = ConfigManager().parse_args(options.split()).build()
losses = []
trainer.metrics_processor.log = lambda step, loss, *rest, **more: losses.append(float(loss))
trainer.train()
trainer.close()
assert abs(losses[0] - math.log(2048)) < 2 and losses == sorted(set(losses), reverse=True) and len(losses) == 4, losses
torch.distributed.destroy_process_group()
print("finished", losses)
