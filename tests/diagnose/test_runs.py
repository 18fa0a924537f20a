"""What only a real run shows: ranks, spawned processes, the interpreter's own exit, and a file that changes."""


def test_a_spawned_rank_is_explained_once(run):
    result = run(
        """
        import torch
        from torch import nn

        class Distiller(nn.Module):
            def __init__(self):
                super().__init__()
                self.student = nn.Linear(4, 4)
                self.teachers = [nn.Linear(4, 4).cuda()]

            def forward(self, x):
                return self.student(x) - self.teachers[0](x)

        def work(rank):
            Distiller().to(1)(torch.ones(4, device=1))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
        """
    )
    (finding,) = result.findings
    assert (finding["kind"], finding["cause"]["line"], finding["crash"]["line"]) == ("unregistered-module", 8, 11)


def test_ranks_that_fail_alike_share_a_finding(run):
    result = run(
        """
        import os
        import torch
        from torch import nn

        def prepare(model, device=None):
            model.to(device)
            return nn.parallel.DistributedDataParallel(model, device_ids=[int(os.environ["LOCAL_RANK"])])

        torch.distributed.init_process_group("nccl")
        prepare(nn.Linear(4, 4))
        """,
        ranks=2,
    )
    (finding,) = result.findings
    assert (finding["kind"], finding["cause"]["line"], finding["crash"]["line"]) == ("move-to-none", 6, 7)
    assert finding["ranks"]


def test_the_programs_own_excepthook_and_an_edit_do_not_mislead(run):
    result = run(
        """
        import pathlib, sys
        import torch

        sys.excepthook = lambda *error: print("failed")
        offset = torch.ones(2)
        pathlib.Path(__file__).write_text("offset.to('cuda')\\n" * 20)
        torch.ones(2).cuda() + offset
        """
    )
    (finding,) = result.findings
    assert result.stdout == "failed\n"
    assert (finding["kind"], finding["cause"]["line"]) == ("input-not-moved", 5)


def test_of_two_methods_that_may_have_run_neither_is_the_cause(run_all, tmp_path):
    script = tmp_path / "tables.py"
    script.write_text(
        "import torch\n"
        "class Flat:\n    def table(self): return torch.ones(3)\n"
        "class Rising:\n    def table(self): return torch.arange(3.0)\n"
        "Flat().table()\n"
        "for kind in [Rising]: torch.ones(3).cuda() + kind().table().softmax(0)\n"
    )
    (finding,) = run_all([script])[script].findings
    assert (finding.cause, {place.line for place in finding.related}) == (None, {3, 5})


def test_a_helper_that_only_computes_from_its_argument_is_not_the_cause(run_all, tmp_path):
    script = tmp_path / "settings.py"
    script.write_text(
        "import torch\n"
        "def duplicate(tensor):\n    return tensor.clone()\n"
        "makers = {'gain': lambda: torch.rand(3)}\n"
        "copies = list(map(duplicate, [makers['gain']()]))\n"
        "torch.ones(3).cuda() * copies[0]\n"
    )
    (finding,) = run_all([script])[script].findings
    assert (finding.cause, [place.line for place in finding.related]) == (None, [3])
