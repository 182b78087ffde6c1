import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from liger_autopatch.core.runtime import Declined, DeviceProperties, Unsupported
from liger_autopatch.ops.attention import flash as attention_flash
from liger_autopatch.ops.attention import launchers, operation
from liger_autopatch.ops.attention import tiling as attention_tiling
from liger_autopatch.ops.attention.operation import Options
from liger_autopatch.ops.attention.tiling import AttnTiling, Tilings
from tests.ops.accuracy import assert_same_bits, check, gradients
from tests.ops.attention.cases import Banded, attention, causal, left_padded, like_cudnn, ranges_of, sdpa
from tests.ops.tensors import BF16, FP16, FP32, ON_GPU, each_dtype, expanded, fp32_and_bf16, normal, sliced, transposed
from tests.support.compare import DEVICE

LENGTH = 333 if ON_GPU else 75  # several tiles, and a part of one
MASKS = {
    "causal": causal,
    "right padding": lambda row, query, keys: (0, torch.minimum(query + 1, keys // (row + 2))),
    "left padding": left_padded,
    "a row of padding": lambda row, query, keys: (0, (query + 1) * row),
    "bidirectional": lambda row, query, keys: (0, keys - row * 37),
    "window": lambda row, query, keys: (query - keys // 2 + 1, query + 1),
    "two-sided window": lambda row, query, keys: (query - 5, query + 6),
    "image blocks": lambda row, query, keys: (0, torch.where(query // 23 % 2 == row, query // 23 * 23 + 23, query + 1)),
    "in no order": lambda row, query, keys: (query * 37 % keys, (query * 61 + row) % (keys + 1)),
    "a gap among full rows": lambda row, query, keys: (0, torch.where(query == 40, 3, keys)),
    "documents": Banded([1, LENGTH - 31, 30, 7, 0, LENGTH - 7]),
}


@pytest.fixture(autouse=True)
def _our_kernel_alone(monkeypatch):
    """cuDNN's masked rows are not zero, and flash attention has tests of its own."""
    monkeypatch.setattr(attention_flash, "serves", lambda *_: False)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.fixture
def tiled_by(monkeypatch):
    def use(choose):
        monkeypatch.setattr(attention_tiling, "choose", choose)
        launchers._setup.cache_clear()

    yield use
    launchers._setup.cache_clear()


def over_tiles(dtype, batch=2, **options):
    return attention(dtype, (batch, LENGTH), **{"keys": None, "mask": causal, "heads": (1, 1), "size": 32} | options)


def qkv(batch=1, heads=1, length=LENGTH, size=32):
    return [normal(batch, heads, length, size).requires_grad_() for _ in range(3)]


@pytest.mark.parametrize("name", MASKS)
def test_masks_as_in_sdpa(name):
    check(over_tiles(FP32, mask=MASKS[name], stock=sdpa))
    if ON_GPU:
        check(over_tiles(BF16, mask=MASKS[name], stock=sdpa, heads=(8, 4), size=128))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [transposed, sliced, expanded])
@pytest.mark.parametrize("size", [64, 128])
def test_strided_tensors_where_tma_loads_the_tiles(size, layout):
    check(over_tiles(BF16, heads=(4, 2), size=size).laid_out(layout), seed_layout=layout)


@each_dtype
@pytest.mark.parametrize("features", [{}, {"softcap": 2.0}, {"has_sinks": True}], ids=["plain", "capped", "sinks"])
def test_rows_that_see_nothing_as_in_eager_code(dtype, features):
    check(over_tiles(dtype, mask=left_padded, **features))


@fp32_and_bf16
def test_rows_with_no_key_that_see_every_key(dtype):
    check(over_tiles(dtype, mask=left_padded, stock=like_cudnn))


@pytest.mark.parametrize(("queries", "keys"), [(1, LENGTH), (LENGTH, 5), (5, LENGTH)])
def test_cross_attention_and_a_cache(queries, keys):
    check(attention(BF16, (2, queries), keys, lambda row, query, keys: (row, keys - queries % keys + query + 1)))


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (8, 4), (7, 1), (16, 1)], ids=str)
def test_fewer_key_heads(heads):
    check(attention(BF16, (1, 19), heads=heads))


@fp32_and_bf16
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(5, 3), (8, 8), (64, 64), (72, 72), (100, 100), (128, 24), (192, 128), (196, 196), (256, 256), (40, 512)],
)
def test_head_sizes(dtype, size, value_size):
    check(attention(dtype, (1, LENGTH if ON_GPU else 19), None, causal, (2, 1), size, value_size))


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("isolates_padding", [False, True])
def test_every_feature_at_each_tiling(dtype, size, isolates_padding):
    features = {"softcap": 5.0, "dropout": 0.1, "isolates_padding": isolates_padding}
    check(over_tiles(dtype, mask=left_padded, heads=(4, 2), size=size, **features))


def test_tiles_that_are_loaded_through_descriptors(tiled_by):
    described = AttnTiling(32, 32, 4, 2, tma=True)
    if ON_GPU and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs TMA")
    tiled_by(lambda *_: Tilings(described, described, described))
    check(over_tiles(BF16, mask=MASKS["window"], heads=(2, 1), size=24).changing(k=sliced, v=expanded))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys_on_hoppers_tilings(tiled_by, launches, queries, keys):
    if not ON_GPU:
        choose = attention_tiling.choose
        tiled_by(lambda _, *args: choose(SimpleNamespace(is_nvidia=True, major=9), *args))
    inputs = [torch.ones(1, 2, n, 128, dtype=BF16, device=DEVICE, requires_grad=True) for n in (queries, keys, keys)]
    out = operation.run(Options(0.1), *inputs, ranges_of(lambda *_: (0, keys), 1, queries, keys, DEVICE))
    assert out.shape == (1, queries, 2, 128) and not any(
        x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs))
    )
    assert launches


def test_unequal_tiles_and_split_gradients(tiled_by):
    tiled_by(
        lambda *_: Tilings(AttnTiling(64, 16, 4, 1), AttnTiling(64, 32, 4, 1), AttnTiling(32, 16, 4, 1), splits_kv=True)
    )
    check(over_tiles(FP32, 1, mask=MASKS["window"], dropout=0.2))


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_large_scores(softcap):
    check(over_tiles(BF16, 1, softcap=softcap).changing(q=lambda q: 40 * q))


@pytest.mark.parametrize("size", [64, 512])
def test_backward_repeats_the_bits_of_large_scores(size, launches):
    """A query that sees one key gives it a weight of exactly 1, if backward's score is forward's."""
    q, k, v = qkv(length=19, size=size)
    mirrored = ranges_of(lambda row, query, keys: (keys - 1 - query, keys - query), 1, 19, 19, DEVICE)
    out = operation.run(Options(1.0), q, k, v, mirrored)
    grad = normal(*out.shape)
    assert torch.equal(torch.autograd.grad(out, v, grad)[0], grad.transpose(1, 2).flip(2))
    assert "attention_backward_keys" in launches


def test_sinks_far_from_the_scores():
    extremes = torch.tensor([-torch.inf, -200.0, 0.0, 200.0], device=DEVICE)
    check(attention(FP32, has_sinks=True).changing(sinks=lambda sinks: sinks + extremes))


def test_autocast_over_inputs_of_two_dtypes():
    case = attention(FP32, stock=sdpa).changing(v=lambda v: v.to(BF16))
    check(case.but(autocast=BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 256])
def test_tf32_only_where_it_is_allowed(size):
    case = over_tiles(FP32, size=size)
    inputs = case.inputs()
    exact = case.ours(**inputs)
    torch.set_float32_matmul_precision("high")
    try:
        check(case)
        assert not torch.equal(case.ours(**inputs), exact)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_tiles_outside_the_ranges_are_never_read(launches):
    """Multiplying by a weight of zero would still spread these NaNs."""
    tile = 128 if ON_GPU else 32
    ranges = Banded([tile] * 3, after=None).ranges(1, 3 * tile, DEVICE)
    inputs = qkv(length=3 * tile)
    is_middle = (torch.arange(3 * tile, device=DEVICE) // tile == 1)[:, None]
    out = operation.run(Options(0.2), *[x + torch.where(is_middle, 0, torch.nan) for x in inputs], ranges)
    for x in (out.transpose(1, 2), *torch.autograd.grad(out, inputs, torch.ones_like(out))):
        assert torch.equal(x.isfinite(), is_middle.expand_as(x))
    assert "attention_backward_keys" in launches


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("size", [64, 128, 256] if ON_GPU else [32])
def test_a_nan_in_isolated_padding_reaches_no_real_token(size, launches):
    real = LENGTH - 9
    ranges = ranges_of(lambda row, query, keys: (0, torch.where(query < real, query + 1, 0)), 1, LENGTH, LENGTH, DEVICE)
    inputs = [x.to(BF16) for x in qkv(size=size)]
    noise = torch.where(torch.arange(LENGTH, device=DEVICE) < real, 0, torch.nan).to(BF16)[:, None]
    out = operation.run(Options(0.1, isolates_padding=True), *[x + noise for x in inputs], ranges)[:, :real]
    assert out.isfinite().all() and all(x[:, :, :real].isfinite().all() for x in torch.autograd.grad(out.sum(), inputs))
    assert "attention_backward_keys" in launches


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_reaches_every_query_that_sees_it(name):
    case = over_tiles(FP16, 1)
    inputs = case.inputs()
    inputs[name][0, 0, 70] = torch.nan
    assert case.ours(**inputs)[0, 70:].isnan().all()


def test_layers_share_what_backward_derives_from_the_ranges(launches):
    ranges, (x, *_) = ranges_of(causal, 1, 19, 19, DEVICE), qkv(length=19)
    for _ in range(3):
        x = operation.run(Options(0.2), x, x, x, ranges).transpose(1, 2)
    x.sum().backward()
    assert (launches.count("attention_backward_keys"), launches.count("attention_query_spans")) == (3, 1)


@fp32_and_bf16
def test_dropout(dtype):
    check(over_tiles(dtype, heads=(2, 1), dropout=0.3, has_sinks=True))


def test_second_derivatives_drop_the_same_weights():
    def of_a_penalty(outputs, leaves, seeds):
        penalty = sum(grad.square().sum() for grad in gradients(outputs, leaves, seeds, create_graph=True).values())
        return gradients([penalty], leaves, [torch.ones_like(penalty)])

    case = attention(FP32, mask=left_padded, dropout=0.3, softcap=2.0)
    check(case.but(backward=()), backward=of_a_penalty)


def test_dropout_keeps_its_rate_with_no_pattern():
    shape = torch.Size((2, 4, 256, 256))
    draws = [operation.kept(operation.draw_seed(DEVICE), shape, 0.25).float() - 0.75 for _ in range(2)]
    deviation = (0.25 * 0.75) ** 0.5
    assert abs(draws[0].mean()) < 5 * deviation / shape.numel() ** 0.5
    for other in (draws[1], draws[0].mT.triu(1), *[draws[0].roll(1, dim) for dim in range(4)]):
        assert abs((draws[0] * other).mean()) < 8 * deviation**2 / shape.numel() ** 0.5


def test_dropout_draws_anew_and_checkpointing_repeats_it():
    inputs, ranges = qkv(length=19), ranges_of(causal, 1, 19, 19, DEVICE)

    def run(*inputs):
        return operation.run(Options(0.2, dropout=0.5), *inputs, ranges)

    def step(function):
        torch.manual_seed(1)
        out = function(*inputs)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    assert not torch.equal(run(*inputs), run(*inputs))
    assert_same_bits(step(lambda *inputs: checkpoint(run, *inputs, use_reentrant=False)), step(run))
    assert not operation.run(Options(0.2, dropout=1.0), *inputs, ranges).any()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"k": torch.zeros(1, 2, 4, 8)}, "do not fit"),
        ({"k": torch.zeros(1, 3, 5, 8), "v": torch.zeros(1, 3, 5, 8)}, "do not fit"),
        ({"q": torch.zeros(2, 4, 5, 8)}, "do not fit"),
        ({"sinks": torch.zeros(2)}, "do not fit"),
        ({"v": torch.zeros(1, 2, 5, 513)}, "513"),
        ({"v": torch.zeros(1, 2, 5, 8, dtype=BF16)}, "bfloat16"),
        ({"q": torch.zeros(1, 4, 5, 8, dtype=torch.float64)}, "float64"),
        ({"options": Options(0.0, dropout=0.1)}, "scale 0.0"),
    ],
)
def test_a_refusal_comes_before_any_effect(change, reason, launches):
    call = {"options": Options(0.2, dropout=0.1), "q": normal(1, 4, 5, 8), "k": normal(1, 2, 5, 8)}
    call |= {"v": call["k"], "ranges": ranges_of(causal, 1, 5, 5, DEVICE)}
    call |= {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in change.items()}
    generator = torch.cuda.get_rng_state if ON_GPU else torch.get_rng_state
    before = generator()
    with pytest.raises(Unsupported, match=reason):
        operation.run(**call)
    assert not launches and torch.equal(generator(), before)


def test_heads_too_large_for_shared_memory_are_declined(tiled_by):
    tiled_by(lambda *_: None)
    with pytest.raises(Declined, match="shared memory"):
        operation.run(Options(0.2), *qkv(length=5), ranges_of(causal, 1, 5, 5, DEVICE))


def test_every_tiling_reads_whole_tiles_of_the_padded_tables():
    gpus = [DeviceProperties(1, True, major, kib * 1024) for major, kib in [(8, 99), (8, 163), (9, 227), (10, 227)]]
    for gpu, width, itemsize in itertools.product(
        [*gpus, DeviceProperties(1, False, 9, 2**16)], [16, 64, 128, 256, 512], [2, 4]
    ):
        tilings = attention_tiling.choose(gpu, width, itemsize)
        assert tilings.queries.held % tilings.keys.streamed == 0 if tilings else (width, itemsize) == (512, 4)
