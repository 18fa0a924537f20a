import json
import pickle
import subprocess
import sys

import pytest

GIB = 1 << 30


def test_a_job_larger_than_the_host_runs_and_is_judged(shapes, tmp_path):
    result = shapes("one_gpu", "--html", "page.html")
    assert "finished" in result.stdout, result.story
    assert [(each["kind"], each["crash"]["line"]) for each in result.findings] == [
        ("device-assert", result.line("assert"))
    ]
    left_out = result.report["shapes_only"]
    assert {"file": "train.py", "line": result.line("read")} in left_out["reads"]
    assert {"file": "train.py", "line": result.line("branch")} in left_out["branches"]
    assert f"branched on a made-up value at train.py:{left_out['branches'][0]['line']}" in result.stderr

    [gpu] = result.report["memory"]
    assert sum(gpu["roles"].values()) == gpu["allocated"] == max(allocated for allocated, _ in gpu["timeline"])
    assert [gpu["roles"][role] // GIB for role in ("weights", "gradients", "optimizer")] == [16, 16, 16]
    assert "16.0 GiB  weights" in result.stderr
    assert "16.0 GiB</td>" in (tmp_path / "page.html").read_text()


def test_made_up_weights_replace_no_file_and_load_nowhere_else(shapes, tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors")
    pytest.importorskip("transformers")
    (tmp_path / "best.pt").write_text("a month of training")
    result = shapes("files")
    assert ("finished" in result.stdout, result.status, result.findings) == (True, 0, []), result.story
    assert (tmp_path / "best.pt").read_text() == "a month of training"
    assert torch.load(tmp_path / "real.pt")["small"].tolist() == [0, 1, 2, 3]
    for name in ("new.pt", "best.pt.shapes-only"):
        with pytest.raises(pickle.UnpicklingError, match="made_up_values"):
            torch.load(tmp_path / name)
    for name in ("new.safetensors", "tuned/model.safetensors"):
        with pytest.raises(safetensors.SafetensorError, match="made-up values"):
            safetensors.safe_open(tmp_path / name, "pt")


def test_a_program_that_objects_to_a_made_up_value_is_not_blamed(run):
    source = """
        import torch
        total = torch.ones(1 << 20, device="cuda").sum().item()
        assert total == 1 << 20
    """
    result = run(source, "--shapes-only")
    [finding] = result.findings
    assert (result.report["outcome"], finding["cause"], finding["related"][0]["line"]) == ("unsupported", None, 2)


def test_fit_finds_the_largest_batch(tmp_path, plain_environment):
    (tmp_path / "train.py").write_text("import sys, torch\ntorch.empty(int(sys.argv[1]), 1 << 30, device='cuda')\n")
    command = "fit --vary batch=3:5 --memory 20GiB --steps 1 --batches 1 --report fit.json train.py {batch}".split()
    done = subprocess.run(
        [sys.executable, "-m", "drygpu", *command], cwd=tmp_path, env=plain_environment, capture_output=True, text=True
    )
    # Five rows are the whole GPU, and the CUDA context needs some of it.
    assert (done.returncode, done.stdout) == (0, "batch=4\n"), done.stderr
    assert "batch=5 runs out of memory" in done.stderr and "Traceback" not in done.stderr
    assert json.loads((tmp_path / "fit.json").read_text())["fit"] == {"name": "batch", "largest": 4}
