"""Values and gradients of what CUDA computes with kernels of its own, against the CPU's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten
LOOSE = {"rtol": 3e-2, "atol": 3e-2}


def results(function, inputs, device, dtype):
    """Outputs, then gradients of inputs and parameters, as float32 on the CPU."""
    is_module = isinstance(function, nn.Module)
    function = copy.deepcopy(function).to(device, dtype) if is_module else function
    inputs = [each.to(device, dtype).requires_grad_() for each in copy.deepcopy(inputs)]
    outputs = tree_leaves(function(*inputs))
    assert {str(each.device) for each in outputs} == {device}
    loss = sum((each.float() * torch.linspace(-1, 1, each.numel()).view_as(each).to(device)).sum() for each in outputs)
    grads = torch.autograd.grad(loss, inputs + (list(function.parameters()) if is_module else []))
    buffers = list(function.buffers()) if is_module else []
    return [each.detach().float().cpu() for each in (*outputs, *grads, *buffers)]


def assert_matches_cpu(function, *shapes, dtype=torch.float32, reference=None):
    inputs = [torch.randn(shape).to(dtype).float() for shape in shapes]
    got = results(function, inputs, "cuda:1", dtype)
    want = results(reference or function, inputs, "cpu", torch.float32)
    torch.testing.assert_close(got, want, **({"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else LOOSE))


MODULES = {
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True), (2, 5, 3)),
    "lstm with projections": (lambda: nn.LSTM(3, 4, proj_size=2), (5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, bias=False), (5, 2, 3)),
    "rnn": (lambda: nn.RNN(3, 4), (5, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
    "rms norm": (lambda: nn.RMSNorm((2, 4)), (3, 2, 4)),
    "layer norm": (lambda: nn.LayerNorm(8), (3, 8)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(3), (4, 3, 2, 2)),
    "batch norm in eval": (lambda: nn.BatchNorm1d(3).eval(), (4, 3)),
    "instance norm": (lambda: nn.InstanceNorm1d(3), (2, 3, 6)),
    "convolution": (lambda: nn.Conv2d(2, 3, 2), (2, 2, 4, 4)),
    "transposed convolution": (lambda: nn.ConvTranspose1d(2, 3, 2, stride=2), (2, 2, 4)),
    "pooling": (lambda: nn.AvgPool3d(2), (1, 2, 4, 4, 4)),
    "log sigmoid": (nn.LogSigmoid, (7,)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 8, 0.0, F.gelu, batch_first=True), (2, 3, 16)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("make", "shape"), MODULES.values(), ids=MODULES)
def test_modules(make, shape, dtype):
    assert_matches_cpu(make(), shape, dtype=dtype)


def test_gru_cell_by_cell_and_packed():
    class Packed(nn.GRU):
        def forward(self, x):
            output, last = super().forward(nn.utils.rnn.pack_padded_sequence(x, [4, 2]))
            return output.data, last

    assert_matches_cpu(Packed(3, 4, 2), (4, 2, 3))
    with torch.backends.cudnn.flags(enabled=False):
        assert_matches_cpu(Packed(3, 4, 2), (4, 2, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_rnn_dropout_follows_the_gpus_generator_and_has_its_gradient(kind):
    model = kind(2, 3, 3, dropout=0.4, bidirectional=True).to("cuda:1", torch.float64)
    x = torch.randn(3, 2, 2, device="cuda:1", dtype=torch.float64, requires_grad=True)

    def seeded(x, seed=0):
        torch.cuda.default_generators[1].manual_seed(seed)
        return tuple(tree_leaves(model(x)))

    on_cpu = torch.get_rng_state()
    assert torch.equal(seeded(x)[0], seeded(x)[0])
    assert not torch.equal(seeded(x)[0], seeded(x, 1)[0])
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert torch.autograd.gradcheck(seeded, x)


def test_rnn_dropout_keeps_its_share_and_scales_it():
    model = nn.RNN(50, 50, 2, nonlinearity="relu", bias=False, dropout=0.2).cuda()
    for name, weight in model.named_parameters():
        (nn.init.eye_ if "_ih_" in name else nn.init.zeros_)(weight)
    output, last = model(torch.ones(1, 200, 50, device="cuda"))
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean().item() == pytest.approx(1, abs=0.03)
    assert last.shape == (2, 200, 50) and last[0].eq(1).all() and torch.equal(last[1], output[0])


AROUND_AN_RNN = {
    "inference mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "saved on the CPU": torch.autograd.graph.save_on_cpu,
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "autocast": lambda: torch.autocast("cuda", torch.bfloat16),
}


@pytest.mark.parametrize("name", AROUND_AN_RNN)
def test_lstm_with_a_frozen_weight_under(name):
    reference, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    reference.weight_ih_l0.requires_grad_(False)
    model = copy.deepcopy(reference).cuda()
    with AROUND_AN_RNN[name]():
        output, _ = model(x.cuda())
    assert output.dtype == (torch.float16 if name == "autocast" else torch.float32)  # cuDNN's, whatever is asked for
    assert output.requires_grad == (name not in ("inference mode", "no_grad"))
    torch.testing.assert_close(output.float().cpu(), wanted := reference(x)[0], **LOOSE)
    if output.requires_grad:
        output.sum().backward()
        wanted.sum().backward()
        assert model.weight_ih_l0.grad is None
        torch.testing.assert_close(model.weight_hh_l0.grad.cpu(), reference.weight_hh_l0.grad, **LOOSE)


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="compiled autograd refuses the core's nodes")
def test_lstm_under_compiled_autograd():
    model, x = nn.LSTM(3, 4).cuda(), torch.randn(5, 2, 3, device="cuda")
    wanted = torch.autograd.grad(model(x)[0].sum(), list(model.parameters()))
    loss = model(x)[0].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], wanted)


@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3, "enable_gqa": True}], ids=str)
def test_attention(backend, options):
    def attend(q, k, v):
        with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, **options)

    keys = (2, 2 if options.get("enable_gqa") else 4, 5, 8)
    assert_matches_cpu(attend, (2, 4, 5, 8), keys, keys, dtype=torch.float16)


def test_attention_with_a_learned_bias_and_other_value_size():
    assert_matches_cpu(F.scaled_dot_product_attention, (2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4), (1, 2, 3, 5))


def test_attention_backward_uses_the_dropout_mask_of_forward():
    q = torch.randn(1, 1, 8, 8, device="cuda")
    v = torch.eye(8, device="cuda").expand(1, 1, 8, 8).clone().requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    assert 8 < (weights == 0).sum() < 56
    weights.backward(v.detach())
    torch.testing.assert_close(v.grad, weights.mT)


def test_packed_attention():
    def separately(q, k, v):
        parts = zip(*(each.transpose(0, 1).split([2, 3], 1) for each in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], 1).transpose(0, 1)

    starts = torch.tensor([0, 2, 5], dtype=torch.int32, device="cuda:1")

    def flash(q, k, v):
        return aten._flash_attention_forward(q, k, v, starts, starts, 3, 3, 0.0, True, False)[0]

    def efficient(*qkv):
        return aten._efficient_attention_forward(*(x[None] for x in qkv), None, starts, starts, 3, 3, 0.0, 1, True)[0][
            0
        ]

    for kernel in (flash, efficient):
        assert_matches_cpu(kernel, *[(5, 2, 8)] * 3, dtype=torch.float16, reference=separately)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_substitutes_work_under_a_cuda_default_tensor_type():
    x = torch.randn(1, 2, 4, 8, device="cuda").half()
    calls = [
        lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
        lambda: F.scaled_dot_product_attention(*[x.float()] * 3, dropout_p=0.5, is_causal=True),
        lambda: aten._scaled_dot_product_flash_attention(x[:, :, :2], x, x, 0.0, True)[:2],
        lambda: aten._flash_attention_forward(x, x, x, None, None, 2, 2, 0.0, True, False)[:2],
        lambda: aten._efficient_attention_forward(x, x, x, None, None, None, None, None, 0.0, 1, True)[:2],
        lambda: F.batch_norm(x, None, None, training=True),
        lambda: torch.batch_norm_gather_stats(x, *[x[0, :, 0, :2].float()] * 2, None, None, 0.1, 1e-5, 32),
        lambda: torch.tril_indices(3, 3, device="cuda"),
    ]

    def call_all():
        torch.manual_seed(0)
        return [call() for call in calls]

    want = call_all()
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        got = call_all()
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    torch.testing.assert_close(got, want)


def test_encoder_in_eval_mode_takes_the_nested_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        want = model(x, src_key_padding_mask=padding)
        got = model.cuda(1)(x.cuda(1), src_key_padding_mask=padding.cuda(1))
    assert not got[1, 2:].any()
    torch.testing.assert_close(got.cpu(), want)


def test_pieces_of_sync_batch_norm_equal_batch_norm_on_the_whole_batch():
    x, grad, weight = torch.randn(6, 3, 4).requires_grad_(), torch.randn(6, 3, 4), torch.rand(3).requires_grad_()
    running = [torch.zeros(3), torch.ones(3)]
    gpu_running, gpu_weight = [each.cuda() for each in running], weight.detach().cuda()
    want = F.batch_norm(x, *running, weight, training=True)
    want.backward(grad)

    parts, grads = x.detach().cuda().split([2, 4]), grad.cuda().split([2, 4])
    counts = torch.tensor([8, 16], device="cuda")
    local = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in parts), strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(parts[0], *local, *gpu_running, 0.1, 1e-5, counts.float())
    got = torch.cat([torch.batch_norm_elemt(part, gpu_weight, None, *stats, 1e-5) for part in parts])
    pairs = list(zip(grads, parts, strict=True))
    reduced = [torch.batch_norm_backward_reduce(*pair, *stats, gpu_weight, True, True, True) for pair in pairs]
    *sums, grad_weight, _ = map(sum, zip(*reduced, strict=True))
    grad_x = torch.cat(
        [torch.batch_norm_backward_elemt(*pair, *stats, gpu_weight, *sums, counts.int()) for pair in pairs]
    )
    torch.testing.assert_close(
        [got, grad_x, grad_weight, *gpu_running], [want, x.grad, weight.grad, *running], check_device=False
    )


def test_ldexp_with_an_integer_exponent_stays_away_from_the_real_runtime():
    x, exponent = torch.ones(3, device="cuda:1"), torch.arange(3, device="cuda:1")
    assert torch.ldexp(x, exponent).tolist() == x.clone().ldexp_(exponent).tolist() == [1, 2, 4]
    assert torch.ldexp(x, torch.tensor(1.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="found at least two devices, cuda:1 and cpu"):
        torch.ldexp(x, torch.tensor(1))


def test_dtypes_that_only_cuda_has():
    assert_matches_cpu(lambda x: x.log_softmax(0, dtype=torch.float32), (5,), dtype=torch.float16)
    assert_matches_cpu(lambda x: torch.fft.irfft(torch.fft.rfft(x)), (8,), dtype=torch.float16)
    big = torch.full((1, 4), 300, dtype=torch.float16, device="cuda")
    if torch.__version__ >= (2, 8):
        assert torch.mm(big, big.t(), out_dtype=torch.float32).item() == 360000
    assert torch.mm(big, big.t()).isinf()
    assert torch.histc(torch.tensor([0, 3, 3], device="cuda"), 2, 0, 4).tolist() == [1, 2]


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_products(convert):
    matrix = convert(torch.randn(4, 3).relu())
    assert_matches_cpu(lambda x: matrix.to(x.device) @ x, (3, 2))
    moved = matrix.cuda(1)
    moved.values().mul_(2)
    torch.testing.assert_close(moved.add_(moved.clone()).to_dense().cpu(), matrix.to_dense() * 4)


def test_gradient_of_sign_is_a_zero_tensor():
    x = torch.randn(3, device="cuda", requires_grad=True)
    (x.sgn() + x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_a_hot_torchscript_function_is_not_fused_for_a_gpu():
    trace = torch.jit._trace.trace  # torch 2.16 has no public name for it
    function = trace(lambda x: (x * 2 + 1).tanh() * x, torch.ones(3, device="cuda"))
    for _ in range(4):
        assert_matches_cpu(function, (3,), reference=lambda x: (x * 2 + 1).tanh() * x)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_keeps_its_share_and_backward_uses_the_same_mask(p):
    x = torch.ones(201, 201, device="cuda", requires_grad=True)
    y = F.dropout(x.t(), p)
    y.sum().backward()
    kept = (y > 0).float()
    assert torch.equal(x.grad.t(), y)
    assert y.max().item() == pytest.approx(1 / (1 - p))
    assert kept.mean().item() == pytest.approx(1 - p, abs=0.01)
    assert (kept[1:] * kept[:-1]).mean().item() == pytest.approx((1 - p) ** 2, abs=0.01)


@pytest.mark.parametrize("name", ["add", "mul", "div"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("numbers", [0.1, 3, 1e300, 0.0, [0.3, -7.7, 1e-50], [2, 0.7, 5]], ids=str)
@pytest.mark.parametrize("rows", [2, 11, 1000])
def test_foreach_arithmetic_has_the_cpus_very_bits(name, dtype, numbers, rows):
    bases = [torch.randn(5, 8), torch.randn(()), torch.randn(rows, 7, dtype=dtype)]
    on_gpu = [base.cuda() for base in bases]
    for tensors in (bases, on_gpu):
        getattr(torch, f"_foreach_{name}_")([tensors[0][:, ::2], tensors[1], tensors[2][1:].t()], numbers)
    torch.testing.assert_close([tensor.cpu() for tensor in on_gpu], bases, rtol=0, atol=0, equal_nan=True)
    assert [tensor._version for tensor in on_gpu] == [1, 1, 1]


def test_foreach_wants_a_number_for_each_tensor():
    with pytest.raises(RuntimeError, match="same number of elements as scalar list"):
        torch._foreach_mul_([torch.ones(2, device="cuda")] * 2, [2.0])


@pytest.mark.parametrize("other", [3, torch.tensor(3.0), torch.full((2,), 3.0)], ids=["number", "CPU scalar", "GPU"])
def test_small_operators_leave_their_arguments_and_results_apart(other):
    x = torch.ones(2, device="cuda:1")
    other = other.to(x.device) if torch.is_tensor(other) and other.dim() else other
    results = [x + other, x * other, x.neg(), x + x]
    assert x.mul_(other) is x and x.add_(x, alpha=2) is x
    assert [each.tolist() for each in (*results, x)] == [[4, 4], [3, 3], [-1, -1], [2, 2], [9, 9]]
    assert {each.device for each in results} == {x.device}
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(2).add_(other)
