"""Packages that only a GPU machine can build, and when a program gets drygpu's stand-in for them."""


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
    program("apex_training", ranks=2)


def test_nvidia_smi_and_nvml(program):
    program("monitors", env={"CUDA_VISIBLE_DEVICES": "1"})
