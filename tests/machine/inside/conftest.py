import pytest


@pytest.fixture(autouse=True)
def fresh_machine():
    import torch

    from drygpu.machine.start import install

    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    install.reset()


@pytest.fixture
def findings(monkeypatch):
    """The findings that the machine reports during a test. They are kept out of the run's own report."""
    from drygpu.protocol import records

    found = []
    monkeypatch.setattr(records, "write_finding", found.append)
    return found
