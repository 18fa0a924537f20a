"""Bugs in installed code: in the user's own project, and in a package that a correct caller uses."""

import os
import textwrap

import pytest

KIT = """
    import torch

    class Runner:
        def __init__(self, net, device=None):
            self.net = net.to(device)

    class Masked(torch.nn.Linear):
        def forward(self, x):
            mask = torch.ones(x.shape)
            return super().forward(x * mask)

    class Scaled(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.scale = torch.ones(4)

        def forward(self, x):
            return x * self.scale

    class Sound(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.arange(4, device=x.device))
"""
# The caller's line, the kind, and the guilty file and line.
CALLERS = {
    "none": ("kit.Runner(torch.nn.Linear(4, 1)).net(torch.ones(4).cuda())", "move-to-none", "kit.py", 6),
    "factory": ("kit.Masked(4, 4).cuda()(torch.ones(4).cuda())", "factory-without-device", "kit.py", 10),
    "attribute": ("kit.Scaled().cuda()(torch.ones(4).cuda())", "unregistered-tensor", "kit.py", 16),
    "caller": ("x = torch.ones(4)\nkit.Sound(4, 4).cuda()(x)", "factory-without-device", "caller.py", 2),
}


@pytest.fixture(scope="module")
def callers(run_all, tmp_path_factory):
    root = tmp_path_factory.mktemp("packages")
    (root / "site-packages").mkdir()
    (root / "site-packages" / "kit.py").write_text(textwrap.dedent(KIT))
    for name, (line, *_) in CALLERS.items():
        (root / f"{name}.py").write_text(f"import kit, torch\n{line}\n")
    outcomes = run_all([root / f"{name}.py" for name in CALLERS], path=root / "site-packages")
    return {script.stem: outcome for script, outcome in outcomes.items()}


@pytest.mark.parametrize("name", CALLERS)
def test_a_package_is_blamed_for_its_own_bugs_only(callers, name):
    (finding,) = callers[name].findings
    assert (finding.kind, finding.cause.file.rpartition("/")[2], finding.cause.line) == CALLERS[name][1:]
    assert finding.crash.file.endswith(f"{name}.py")


def test_a_project_whose_source_is_in_the_working_folder_is_the_users(run, tmp_path):
    for home in ("src", "site-packages"):
        (tmp_path / home / "mine").mkdir(parents=True)
        (tmp_path / home / "mine" / "__init__.py").write_text("import torch\ntorch.ones(1).cuda().numpy()\n")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path / "site-packages")]))
    (finding,) = run("import mine", env={"PYTHONPATH": path}).findings
    assert finding["cause"]["file"].endswith("site-packages/mine/__init__.py")
