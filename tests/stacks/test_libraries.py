"""Whole stacks, with tiny random models. Sharding, pipelines and distributed checkpoints are in tests/nccl."""

import importlib.util
import subprocess
import sys

import pytest


def needs(*packages):
    """As importorskip, without the seconds that the import costs."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def test_wrappers_on_two_ranks(program):
    program("ranks", ranks=2, status=1)


@needs("transformers", "accelerate")
@pytest.mark.parametrize("ranks", [0, 2], ids=["DataParallel", "DDP"])
def test_transformers(program, ranks):
    program("transformers_trainer", ranks=ranks, status=1)


@needs("transformers")
def test_a_model_gets_flash_attention_by_asking_for_it(program):
    assert any("flash_attn" in note for note in program("transformers_flash").report["notes"])


@needs("lightning")
def test_lightning(program):
    program("lightning_trainer", status=1)


@needs("transformers", "accelerate", "lightning")
def test_trainers_reach_their_end_with_two_batches(program):
    program("two_batches", "--batches", "2", ranks=2)


@needs("bitsandbytes")
def test_bitsandbytes(program):
    assert any("bitsandbytes" in note for note in program("quantized").report["notes"])


@needs("deepspeed")
def test_deepspeed(program):
    program("deepspeed_zero", ranks=2, status=125, env={"CUDA_HOME": "/no/toolkit"})


@needs("megatron")
@pytest.mark.parametrize("split, flags", [("pipeline", []), ("tensor", ["--with", "apex", "--with", "flash_attn"])])
def test_megatron(program, split, flags):
    program("megatron_gpt", *flags, ranks=2, env={"SPLIT": split})


@needs("torchtitan")
def test_torchtitan(program):
    program("torchtitan_debug_model", ranks=2)


@needs("liger_kernel", "triton")
def test_liger(program):
    assert any("Triton's interpreter" in note for note in program("liger").report["notes"])


@needs("trl", "triton")
def test_trl(program):
    assert any("Triton's interpreter" in note for note in program("trl_loss", "--gpus", "1").report["notes"])


@needs("torchvision")
def test_torchvision(program):
    program("vision")


@needs("kernels")
def test_hub_kernels(program):
    assert any("Hub" in note for note in program("hub_kernels", status=125).report["notes"])


@needs("transformers")
def test_example_matches_its_cpu_run(run, request, plain_environment):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        pytest.skip("needs distilbert/distilgpt2: run examples/finetune_gpt2.py once to download it")
    example, offline = request.config.rootpath / "examples/finetune_gpt2.py", {"HF_HUB_OFFLINE": "1"}
    on_cpu = subprocess.check_output([sys.executable, example], env=plain_environment | offline, text=True)
    on_gpus = run(example.read_text(), "--gpus", "4", ranks=4, env=offline)
    assert (on_gpus.status, on_gpus.findings) == (0, []), on_gpus.stderr
    assert on_gpus.report["exercised"]["gpus"] == [0, 1, 2, 3]
    expected, losses = ([float(line.split()[3]) for line in text.splitlines()] for text in (on_cpu, on_gpus.stdout))
    assert len(losses) == 3 and losses == pytest.approx(expected, abs=2e-4)
