"""Something that only works on a GPU (DDP with device_ids, SyncBatchNorm, NCCL) was given a CPU tensor."""

from __future__ import annotations

from drygpu.diagnose import misplaced
from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family, tree
from drygpu.diagnose.source import syntax
from drygpu.findings import Finding

_DDP = "parallel/distributed.py"
_NEEDS_GPU = (
    "No backend type associated with device type cpu",
    "Tensors must be CUDA",
    "Expected a cuda device, but got: cpu",
    "must be a CUDA tensor",
    "with arguments from the 'CPU' backend",
)


def explain(failure: Failure) -> Finding | None:
    if "SyncBatchNorm expected input tensor to be on GPU" in failure.headline:
        return _sync_batch_norm(failure)
    constructor = failure.library_frame(_DDP, "__init__")
    if constructor and "module" in constructor.locals and "device" in failure.headline:
        return _wrapped_too_early(failure, constructor.locals["module"])
    if failure.library_frame("parallel/scatter_gather.py", "gather_map"):
        return None  # an output that cannot be gathered
    if not any(words in failure.headline for words in _NEEDS_GPU) or not failure.snapshot.gpus:
        return None
    library = [frame for frame in failure.frames[::-1] if not frame.user][:3]
    tensor = next((each for frame in library for each in frame.tensors() if each.device == "cpu"), None)
    verdict = misplaced.explain(failure, tensor, "cuda")
    name = misplaced.name_of(failure, tensor) if tensor else None
    situation = f"{f'`{name}`' if name else 'A tensor'} is on cpu, but this call works only on GPUs."
    return misplaced.finding(failure, verdict, situation) if verdict else None


def _wrapped_too_early(failure: Failure, module: Value) -> Finding | None:
    first = min(module.weights(), key=lambda tensor: (tensor.on_gpu, tensor.device), default=None)
    if first is None or (first.on_gpu and len(family.devices(module)) == 1):
        return None
    verdict = misplaced.explain(failure, first, "cuda")
    name = verdict.subject if verdict and verdict.subject else family.dotted(first, failure)
    situation = f"`{name}` is on {first.device} when DistributedDataParallel needs the whole model on this rank's GPU."
    if verdict is None:
        return failure.finding(
            "module-not-moved", situation, None, "Move the model before wrapping it.", detail=tree.draw(module)
        )
    return misplaced.finding(failure, verdict, situation)


def _sync_batch_norm(failure: Failure) -> Finding:
    message = "SyncBatchNorm in training mode works only on a GPU, and this call gives it a CPU tensor."
    fix = "Move the model and this input to the GPU first, or call `convert_sync_batchnorm` after this line."
    conversions = [
        syntax.where(call, "the layers are converted here") for call in failure.sources.calls("convert_sync_batchnorm")
    ]
    outside = next((frame for frame in failure.user_frames if frame.function != "forward"), None)
    return failure.finding(
        "module-not-moved", message, outside.location() if outside else failure.crash, fix, conversions
    )
