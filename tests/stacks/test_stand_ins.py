"""Packages that only a GPU machine can build, and when a program gets drygpu's stand-in for them."""

import sys

import pytest


def test_flash_attn(program):
    assert any("flash_attn was drygpu's stand-in" in note for note in program("flash_attention").report["notes"])


def test_with_shows_a_stand_in_to_libraries_but_never_hides_a_module_of_that_name(run, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text("import flash_attn")
    (tmp_path / "apex.py").write_text("mine = True")
    source = """
        import sys, torch, apex
        sys.path.append("site-packages")
        import library
        x = torch.ones(1, 2, 1, 8, device="cuda").half()
        assert apex.mine and library.flash_attn.flash_attn_func(x, x, x).sum() == 16
    """
    result = run(source, "--with", "flash-attn", "--with", "apex")
    assert result.status == 0, result.stderr


def test_apex(program):
    findings = program("apex_training", ranks=2, status=1).findings
    assert any("apex.fp16_utils.FP16_Optimizer" in each["message"] for each in findings)


def test_nvidia_smi_and_nvml(program):
    program("monitors", env={"CUDA_VISIBLE_DEVICES": "1"})


def test_missing_gpu_software_is_unsupported_by_name(program):
    messages = [each["message"] for each in program("missing_software", status=1).findings]
    for name in ("flash_attn.ops", "PrecisionLamb", "half_function_typo", "nvdiffrast", "mamba_ssm", "libcudart.so.7"):
        assert sum(name in message for message in messages) == 1, messages


@pytest.mark.parametrize(
    "source, flags, outcome, fix",
    [
        ("import tinycudann", [], "unsupported", "Switch it off"),
        ("exec(compile('import flash_attn', '/site-packages/library.py', 'exec'))", [], "unsupported", "--with"),
        ("import tinycudann", ["--gpus", "0"], "failed", None),
        ("import tinycudann_helpers", [], "failed", None),
        ("try: import tinycudann\nexcept ImportError: 1 / 0", [], "failed", None),
    ],
)
def test_an_import_that_fails_before_torch(run, source, flags, outcome, fix):
    result = run(source, *flags)
    found = [(each["cause"]["line"], fix in each["fix"]) for each in result.findings if each["kind"] == "unsupported"]
    assert (result.report["outcome"], found) == (outcome, [(1, True)] if fix else []), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the host's peak memory in Linux's unit")
def test_at_the_real_size(program):
    program("real_size", "--shapes-only", "--memory", "80GiB")
