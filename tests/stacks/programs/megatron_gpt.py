"""A megatron-core GPT learns with its own schedule, wrapper and optimizer. SPLIT is `pipeline` or `tensor`."""

import itertools
import math
import os

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.distributed.init_process_group("nccl")
split = {f"{os.environ['SPLIT']}_model_parallel_size": 2}
parallel_state.initialize_model_parallel(**split)
is_first, is_last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, **split}
config = TransformerConfig(**sizes, pipeline_dtype=torch.float32, finalize_model_grads_func=finalize_model_grads)
gpt = GPTModel(config, get_gpt_layer_local_spec(), 64, 8, pre_process=is_first, post_process=is_last).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01), [model])
ids = torch.arange(16, device="cuda").view(2, 8)
mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda").triu(1)


def forward(batches, model):
    ids = next(batches)
    return model(ids, ids % 8, mask, labels=ids), lambda losses: (losses.mean(), losses.mean().item())


losses = []
for _ in range(3):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    shape = {"num_microbatches": 2, "seq_length": 8, "micro_batch_size": 2}
    run = get_forward_backward_func()
    losses += run(forward_step_func=forward, data_iterator=itertools.repeat(ids), model=model, **shape)[:1]
    optimizer.step()
assert not is_last or (abs(losses[0] - math.log(64)) < 0.2 and losses[2] < losses[1] < losses[0]), losses
torch.distributed.destroy_process_group()
print("finished")
