"""What CUDA accepts and refuses. The expectations were compared with the host code of torch's CUDA build."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from drygpu.machine import unsupported
from drygpu.machine.rules import limits
from drygpu.machine.start import install
from drygpu.protocol import records


def on(device):
    return lambda *shape, dtype=torch.float32: (torch.rand(shape) + 0.5).to(device, dtype)


cpu, gpu, other = on("cpu"), on("cuda:0"), on("cuda:1")
CUDA_ERROR = getattr(torch, "AcceleratorError", RuntimeError)
LONG, HALF = torch.int64, torch.float16
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices"
CPU_WEIGHT = r"weight type \(torch.FloatTensor\)"
if torch.__version__ >= (2, 16):
    CPU_WEIGHT = "got weight is on cpu, different from other tensors on cuda:0$"

ACCEPTED = {
    "cpu scalar": (lambda: cpu() - other(3), "cuda:1"),
    "cpu scalar in place": (lambda: gpu(3).mul_(cpu()), "cuda:0"),
    "where moves scalars": (lambda: torch.where(gpu(2) > 0, other(), gpu(2)), "cuda:0"),
    "lerp weight": (lambda: torch.lerp(gpu(2), gpu(2), cpu()), "cuda:0"),
    "fill from any device": (lambda: cpu(2).fill_(other()), "cpu"),
    "cpu index": (lambda: other(3)[torch.tensor([0, 2])], "cuda:1"),
    "gpu index writes to cpu": (lambda: cpu(3).index_put_((gpu(1, dtype=LONG),), cpu()), "cpu"),
    "copy": (lambda: other(2, 3).copy_(gpu(3, dtype=HALF)), "cuda:1"),
    "foreach over devices": (lambda: torch._foreach_neg([cpu(2), gpu(2), other(2)])[2], "cuda:1"),
    "generator of another gpu": (lambda: other(2).normal_(generator=torch.Generator("cuda:0")), "cuda:1"),
    "ctc lengths": (lambda: F.ctc_loss(gpu(5, 1, 3), torch.ones(1, 2, dtype=LONG), (5,), (2,)), "cuda:0"),
    "mode with out": (lambda: torch.mode(gpu(3), 0, out=(gpu(), gpu(dtype=LONG)))[0], "cuda:0"),
    "sparse to another gpu": (lambda: torch.empty_like(gpu(2, 2).to_sparse_csr(), device="cuda:1"), "cuda:1"),
    "nested to the cpu": (lambda: torch.nested.nested_tensor([gpu(2), gpu(3)]).cpu(), "cpu"),
    "lazy clone": (lambda: torch._lazy_clone(other(2)).add_(1), "cuda:1"),
}

REFUSED = {
    "one element is no scalar": (lambda: gpu(3) + cpu(1), RuntimeError, TWO_DEVICES + ", cuda:0 and cpu!"),
    "scalar of another gpu": (lambda: gpu(3) * other(), RuntimeError, TWO_DEVICES),
    "cpu total": (lambda: cpu().add_(gpu()), RuntimeError, TWO_DEVICES),
    "two cpu scalars": (lambda: torch.add(cpu(), cpu(), out=gpu()), RuntimeError, "too many CPU scalars"),
    "clamp": (lambda: gpu(2).clamp(min=cpu()), RuntimeError, "got min is on cpu"),
    "matmul": (lambda: gpu(2, 2) @ cpu(2, 2), RuntimeError, r"got mat2 is on cpu.*wrapper_CUDA_mm\)"),
    "cat": (lambda: torch.cat([cpu(0), gpu(2)]), RuntimeError, "wrapper_CUDA_cat"),
    "out": (lambda: torch.sum(gpu(2, 2), 0, out=other(2)), RuntimeError, "Expected out tensor to have device"),
    "mask": (lambda: gpu(2).masked_fill(cpu(2) > 0, 0), RuntimeError, "expected self and mask to be on the same"),
    "gpu index": (lambda: cpu(3)[gpu(1, dtype=LONG)], RuntimeError, r"same device as the indexed tensor \(cpu\)"),
    "conv weight": (lambda: nn.Conv2d(1, 1, 1)(gpu(1, 1, 2, 2)), RuntimeError, CPU_WEIGHT),
    "conv half": (lambda: F.conv1d(gpu(1, 1, 2, dtype=HALF), gpu(1, 1, 1)), RuntimeError, "torch.cuda.HalfTensor"),
    "rnn input": (lambda: nn.GRU(2, 2).cuda()(cpu(1, 1, 2)), RuntimeError, "Input and parameter tensors are not at"),
    "rnn state": (lambda: nn.GRU(2, 2).cuda()(gpu(1, 2), other(1, 2)), RuntimeError, "hidden tensor at cuda:1"),
    "rnn dtype": (lambda: nn.GRU(2, 2).cuda()(gpu(1, 2), gpu(1, 2, dtype=HALF)), RuntimeError, "tensor with Half"),
    "rnn strides": (lambda: nn.GRU(2, 2).cuda()(gpu(1, 2), gpu(1, 4)[:, ::2]), RuntimeError, "hx is not contiguous"),
    "rnn eval": (lambda: nn.GRU(2, 2).cuda().eval()(gpu(1, 2))[0].sum().backward(), RuntimeError, "training mode"),
    "cpu generator": (lambda: gpu(2).normal_(generator=torch.Generator()), RuntimeError, "Expected a 'cuda' device"),
    "gpu generator": (lambda: cpu(2).normal_(generator=torch.Generator("cuda")), RuntimeError, "Expected a 'cpu'"),
    "foreach scalar": (lambda: torch._foreach_mul([gpu(2)], other()), RuntimeError, "scalar tensor expected"),
    "integer matmul": (lambda: gpu(2, 2, dtype=LONG).mm(gpu(2, 2, dtype=LONG)), RuntimeError, "addmm_cuda"),
    "half times float": (lambda: gpu(2, 2, dtype=HALF) @ gpu(2, 2), RuntimeError, "c10::Half != float"),
    "half layer norm": (lambda: nn.LayerNorm(2).cuda()(gpu(2, dtype=HALF)), RuntimeError, "Half but found Float"),
    "half fft size": (lambda: torch.fft.rfft(gpu(6, dtype=HALF)), RuntimeError, "powers of two"),
    "histogram": (lambda: torch.histogram(gpu(3), 2), NotImplementedError, "'CUDA' backend"),
    "ordinal": (lambda: cpu(1).to("cuda:2"), CUDA_ERROR, "invalid device ordinal"),
    "wrapped ordinal": (lambda: cpu(1).to("cuda:200"), RuntimeError, "invalid device ordinal|device index"),
    "pinning": (lambda: torch.empty(1, device="cuda", pin_memory=True), RuntimeError, "dense CPU tensors"),
}


@pytest.mark.parametrize(("call", "device"), ACCEPTED.values(), ids=ACCEPTED)
def test_accepted(call, device):
    assert str(call().device) == device
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("call", "error", "words"), REFUSED.values(), ids=REFUSED)
def test_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_fused_step_refuses_layouts_that_the_cpu_would_get_wrong():
    parameter = nn.Parameter(gpu(3, 2))
    parameter.grad = gpu(2, 3).t()
    with pytest.raises(RuntimeError, match="must have same dtype, device, and layout"):
        torch.optim.Adam([parameter], fused=True).step()


def test_second_derivative_of_cudnn_rnn_is_refused_unless_cudnn_is_off():
    model, x = nn.LSTM(2, 2).cuda(), gpu(3, 1, 2).requires_grad_()

    def penalty():
        torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)[0].square().sum().backward()

    with pytest.raises(NotImplementedError, match="_cudnn_rnn_backward"):
        penalty()
    with torch.backends.cudnn.flags(enabled=False):
        penalty()
    assert model.weight_ih_l0.grad.abs().sum() > 0


def test_batch_norm_of_integer_images_is_refused_by_cudnn():
    images, each = gpu(2, 3, 4, dtype=LONG), gpu(3, dtype=LONG)
    with pytest.raises(RuntimeError, match="getCudnnDataTypeFromScalarType"):
        F.batch_norm(images, each, each, each, each)
    with pytest.raises(RuntimeError, match="getCudnnDataTypeFromScalarType"):
        torch.ops.aten._batch_norm_with_update(images, each, each, each, each, 0.1, 1e-5)


def test_forward_derivative_of_cudnn_rnn_is_refused():
    dual = torch.autograd.forward_ad
    with dual.dual_level(), pytest.raises(NotImplementedError, match="forward AD with _cudnn_rnn"):
        nn.GRU(2, 2).cuda()(dual.make_dual(gpu(1, 2), gpu(1, 2)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("changed", ["input", "state", "weight", "output"])
def test_what_cudnn_saves_may_not_change_before_backward(kind, changed):
    model, x, state = kind(2, 2).cuda(), gpu(3, 1, 2), gpu(1, 1, 2)
    output, _ = model(x, (state, gpu(1, 1, 2)) if kind is nn.LSTM else state)
    with torch.no_grad():
        {"input": x, "state": state, "weight": model.bias_hh_l0, "output": output}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("length", [1, 3])
def test_rnn_gradients_survive_what_cudnn_allows(kind, length):
    reference, x = kind(2, 2), cpu(length, 1, 2)
    model = copy.deepcopy(reference).cuda()
    for _ in range(2):  # gradients that shared memory would be added up wrongly
        reference(x)[0].square().sum().backward()
        output, last = model(x.cuda())
        (last[0] if kind is nn.LSTM else last).mul_(7)
        storage = model.weight_hh_l0.untyped_storage()
        values = storage.clone()
        storage.resize_(0)  # as FSDP does between the passes
        storage.resize_(values.nbytes()).copy_(values)
        model.flatten_parameters()
        output.square().sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_deterministic_mode():
    image = gpu(1, 1, 4, 4).requires_grad_()
    torch.use_deterministic_algorithms(True)
    F.adaptive_avg_pool2d(image, 1).sum().backward()
    assert torch.empty(3, device="cuda").isnan().all()
    with pytest.raises(RuntimeError, match="adaptive_avg_pool2d_backward_cuda does not have a deterministic"):
        F.adaptive_avg_pool2d(image, 2).sum().backward()
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="deterministic implementation"):
        image.median(2)


def test_deterministic_products_run_with_a_workspace_setting(monkeypatch):
    """Before torch 2.10 they raise without it, which a probe of conformance/ checks."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    torch.use_deterministic_algorithms(True)
    assert (gpu(2, 3) @ gpu(3, 4)).shape == (2, 4)


BAD_VALUES = {
    "index": lambda bad: gpu(3)[bad],
    "index_put": lambda bad: gpu(3).index_put_((bad,), gpu(1)),
    "embedding": lambda bad: F.embedding(bad, gpu(3, 2)),
    "embedding_bag": lambda bad: F.embedding_bag(bad.view(1, 1), gpu(3, 2)),
    "index_select": lambda bad: gpu(3).index_select(0, bad),
    "index_add": lambda bad: gpu(3).index_add(0, bad, gpu(1)),
    "index_copy": lambda bad: gpu(3).index_copy(0, bad, gpu(1)),
    "index_fill": lambda bad: gpu(3).index_fill(0, bad, 1),
    "take": lambda bad: gpu(3).take(bad),
    "gather": lambda bad: gpu(3).gather(0, bad),
    "one_hot": lambda bad: F.one_hot(bad, 3),
    "class": lambda bad: F.cross_entropy(gpu(1, 3), bad),
    "pixel class": lambda bad: F.cross_entropy(gpu(1, 3, 1, 1), bad.view(1, 1, 1)),
    "probability": lambda bad: F.binary_cross_entropy(bad.float(), bad * 0.0),
    "bernoulli": lambda bad: torch.bernoulli(bad.float()),
    "multinomial": lambda bad: torch.multinomial(-bad.float(), 1),
    "multinomial with replacement": lambda bad: torch.multinomial(-bad.float(), 2, replacement=True),
}


@pytest.mark.parametrize("call", BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values_assert_on_the_device_and_the_error_sticks(call):
    kept = gpu(1)
    with pytest.raises(CUDA_ERROR, match="device-side assert triggered"):
        call(torch.tensor([7], device="cuda"))
    for later in (kept.cpu, kept.neg, torch.cuda.synchronize):
        with pytest.raises(CUDA_ERROR, match="device-side assert triggered"):
            later()
    install.reset()
    assert kept.item() > 0


def test_python_index_is_checked_on_the_host():
    with pytest.raises(IndexError):
        gpu(3)[7]
    torch.cuda.synchronize()


def test_freed_storage_is_an_illegal_access_and_no_segfault():
    x = gpu(100)
    x.untyped_storage().resize_(0)
    with pytest.raises(CUDA_ERROR, match="illegal memory access"):
        x.sum()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.quantize_per_tensor(gpu(2), 0.1, 0, torch.qint8),
        lambda: torch.linalg.lu(gpu(2, 2), pivot=False),
        lambda: torch._cslt_compress(gpu(32, 32, dtype=HALF)),
        lambda: torch.cuda.tunable.enable(),
    ],
)
def test_what_is_not_emulated_says_so(call, findings):
    with pytest.raises(unsupported.Unsupported, match="drygpu cannot emulate"):
        call()
    assert [(each.severity, each.cause.file) for each in findings] == [("unsupported", __file__)]


def test_integer_division_by_zero_goes_on_with_a_warning(findings):
    top = torch.tensor([7, 7], device="cuda")
    assert (top // 2).tolist() == [3, 3]
    assert (top / 0).isinf().all()
    assert not findings
    assert (top % torch.tensor([4, 0], device="cuda"))[0] == 3
    assert [each.kind for each in findings] == ["integer-division-by-zero"]


def attend(query, **options):
    return F.scaled_dot_product_attention(query, query, query, **options)


def huge(*shape):
    return gpu().expand(shape)


def shrink(side):
    return F.interpolate(gpu(1, 1, side, side), (8, 8), mode="bilinear", antialias=True)


OVER_A_LIMIT = {
    "attention with dropout": (lambda: attend(gpu(65536, 1, 1, 4), dropout_p=0.1), "grid-size", r"exceeds \(65535\)"),
    "flash attention's batch": (lambda: attend(gpu(65536, 1, 2, 8, dtype=HALF)), "grid-size", "invalid configuration"),
    "attention's heads": (lambda: attend(gpu(1, 65536, 1, 4)), "grid-size", "invalid configuration"),
    "a slice of the features": (lambda: attend(gpu(1, 2, 3, 9)[..., :8]), "attention-alignment", "no kernel found"),
    "a mask of one column": (lambda: attend(gpu(1, 1, 3, 8), attn_mask=gpu(3, 1)), "attention-mask", "last dimension"),
    "fractional pooling": (lambda: F.fractional_max_pool2d(gpu(65536, 3, 3), 2, 1), "grid-size", "invalid config"),
    "all distances": (lambda: F.pdist(gpu(65537, 1)), "grid-size", "invalid configuration"),
    "reflection": (lambda: F.pad(huge(1 << 21, 4, 16, 16), (1,) * 4, "reflect"), "32-bit-index", "32-bit index math"),
    "a steep antialiased resize": (lambda: shrink(753), "shared-memory", "49660 vs 49152"),
}


@pytest.mark.parametrize(("call", "rule", "words"), OVER_A_LIMIT.values(), ids=OVER_A_LIMIT)
def test_a_kernels_limit_is_refused_and_does_not_stick(call, rule, words):
    with pytest.raises(RuntimeError, match=words) as raised:
        call()
    assert raised.value.drygpu_rule == rule
    torch.cuda.synchronize()


def test_calls_just_within_the_limits_run():
    assert attend(gpu(65535, 1, 1, 4), dropout_p=0.1).shape == (65535, 1, 1, 4)
    assert attend(gpu(65536, 1, 1, 4)).shape == (65536, 1, 1, 4)
    assert shrink(752).shape == (1, 1, 8, 8)


@pytest.mark.parametrize(
    ("capability", "width", "dropout", "kernel"),
    [
        ((7, 5), 64, 0.0, "EFFICIENT_ATTENTION"),
        ((8, 0), 200, 0.0, "FLASH_ATTENTION"),
        ((8, 9), 200, 0.0, "EFFICIENT_ATTENTION"),
        ((9, 0), 64, 0.0, "CUDNN_ATTENTION"),
        ((9, 0), 64, 0.1, "FLASH_ATTENTION"),
    ],
)
def test_each_gpu_model_chooses_its_attention_kernel(monkeypatch, capability, width, dropout, kernel):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    query = gpu(1, 2, 4, width, dtype=HALF).requires_grad_()
    assert SDPBackend(torch._fused_sdp_choice(query, query, query, dropout_p=dropout)).name == kernel


def test_keys_and_values_with_their_own_numbers_of_heads_get_the_plain_kernels_gradients():
    given = [gpu(1, heads, 3, 8, dtype=HALF).requires_grad_() for heads in (4, 2, 1)]
    results = []
    for kernel in (SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(kernel):
            out = F.scaled_dot_product_attention(*given, enable_gqa=True)
        results.append([out, *torch.autograd.grad(out.square().sum(), given)])
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)


def test_the_sum_of_a_mask_needs_room_for_a_copy_in_int64():
    mask = torch.ones((), dtype=torch.bool, device="cuda").expand(1 << 28)
    with pytest.raises(torch.OutOfMemoryError):
        mask.sum()
    assert mask[:5].sum().item() == 5
    with pytest.raises(torch.OutOfMemoryError):
        mask.sum(dtype=torch.int32)
    assert mask[:5].sum(0, dtype=torch.uint8).item() == 5


def test_a_rule_that_fails_is_reported_and_the_call_goes_on(monkeypatch):
    faults = []
    monkeypatch.setattr(records, "write_fault", faults.append)
    monkeypatch.setitem(limits.LIMITED, "avg_pool2d", lambda call: call.misspelt)
    assert F.avg_pool2d(torch.ones(1, 2, 2, device="cuda"), 2).item() == 1
    assert faults == ["applying CUDA's rules to aten::avg_pool2d"]
