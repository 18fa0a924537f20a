"""A fix spells the device as the program does."""

import pytest

START = "import argparse, torch\n"
ADD = "torch.ones(2).to({}) + torch.zeros(2)\n"
PROGRAMS = {
    "option": ("args = argparse.Namespace(device='cuda')\n" + ADD.format("args.device"), "`device=args.device`"),
    "entry": ("config = {'device': 'cuda:1'}\n" + ADD.format("config['device']"), "`device=config['device']`"),
    "index": ("seed, rank = 1, 1\n" + ADD.format("rank"), "`device=rank`"),
    "number_by_chance": ("seed = 1\n" + ADD.format("1"), '`device="cuda:1"`'),
    "attribute": (
        """
class Trainer:
    def __init__(self):
        self.device = torch.device("cuda")
    def offset(self):
        return torch.zeros(2)
trainer = Trainer()
torch.ones(2).to(trainer.device) + trainer.offset()
""",
        "`device=self.device`",
    ),
    "set_too_late": (
        """
args = argparse.Namespace()
offset = torch.zeros(2)
args.device = "cuda"
torch.ones(2).to(args.device) + offset
""",
        '`device="cuda"`',
    ),
    "rest_of_the_batch": (
        """
def move(batch, gpu):
    batch["x"] = batch["x"].to(gpu)
    return batch
for batch in torch.utils.data.DataLoader([{"x": torch.ones(2), "y": torch.ones(2)}]):
    batch = move(batch, "cuda")
    batch["x"] + batch["y"]
""",
        "`drygpu.place(batch, gpu)`",
    ),
    "device_made_from_itself": (
        """
def make(device):
    for _ in range(2):
        device = torch.device(device)
    return torch.zeros(2, device=device)
torch.ones(2).cuda() + make("cpu")
""",
        "Replace `device=device`",
    ),
}


@pytest.fixture(scope="module")
def outcomes(run_all, tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    for name, (code, _) in PROGRAMS.items():
        (folder / f"{name}.py").write_text(START + code)
    return {script.stem: outcome for script, outcome in run_all(sorted(folder.iterdir())).items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_fix_uses_the_programs_name_for_the_device(outcomes, name):
    (finding,) = outcomes[name].findings
    assert PROGRAMS[name][1] in finding.fix
