"""Forked processes, such as a DataLoader's workers, cannot use CUDA once the parent has."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Placement
from drygpu.lint.flow.library import LOADER
from drygpu.lint.flow.objects import Loader
from drygpu.lint.flow.placed import tensors_in
from drygpu.lint.flow.values import Const, constant
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class CudaAfterFork(Rule):
    kind = "cuda-after-fork"
    calls = (LOADER,)
    examples = (
        Faulty(
            """
            class Rows(torch.utils.data.Dataset):
                def __getitem__(self, index):
                    return torch.ones(4).cuda()  # <-

            DataLoader(Rows(), num_workers=2)
            """
        ),
        Faulty("DataLoader(TensorDataset(torch.ones(8, 4).cuda()), num_workers=2)  # <-"),
        Clean(
            """
            data = TensorDataset(torch.ones(8, 4).cuda())
            DataLoader(data), DataLoader(data, num_workers=2, multiprocessing_context="spawn")
            """
        ),
    )

    def on_placement(self, placement: Placement) -> None:
        fork = self.it.world.forked_after_cuda
        if isinstance(fork, SourceNode):
            self.report(
                placement.site,
                f"{placement.site.brief} runs in a process that was forked after its parent had used CUDA.",
                'Start the process from multiprocessing.get_context("spawn").',
                crash=placement.site,
                related={"the process is made here": fork},
                group=fork,
            )

    def on_call(self, call: Call) -> None:
        workers = constant(call.kwargs.get("num_workers"))
        context = constant(call.kwargs.get("multiprocessing_context", Const("fork")))
        spawns = context != "fork" or call.site.source.mentions(r"set_start_method|\.spawn\(")
        if not (type(workers) is int and workers > 0 and isinstance(call.result, Loader)) or spawns:
            return
        for tensor in tensors_in(call.result.sample):
            if tensor.on_gpu and (placed := tensor.placed_at):
                self.report(
                    placed,
                    f"{placed.brief} puts the data on {tensor.device}, but forked workers cannot use CUDA.",
                    "Keep the data set on the CPU and move each batch in the training loop, or use num_workers=0.",
                    related={"the workers are asked for here": call.site},
                )
