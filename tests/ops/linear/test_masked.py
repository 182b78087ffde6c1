"""An adapter's matmuls under dropout, and the masks that are drawn without torch's dropout."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from liger_autopatch.core.runtime import KernelError
from liger_autopatch.ops.common import dropout
from liger_autopatch.ops.linear import bit_masks, masked
from tests.support.compare import DEVICE, assert_accurate

SHAPES = [(1, 8, 1, 1), (37, 200, 8, 3), (260, 256, 16, 2), (70, 136, 24, 3), (33, 520, 64, 1)]
LARGE = [(2048, 16, 1), (2048, 16, 2), (2048, 16, 3), (6144, 32, 1), (1024, 32, 2), (1024, 32, 3), (896, 64, 1)]
SHAPES += [pytest.param(4301, *sizes, marks=pytest.mark.gpu) for sizes in LARGE]
kinds = pytest.mark.parametrize("kind", ["bytes", "bits"])


def masks_of(kind, count, rows, width):
    """The masks as the kernels get them, and as booleans."""
    given = torch.tensor([3, 5], device=DEVICE), torch.arange(rows, device=DEVICE)
    booleans = [bit_masks.reference(*given, at, width, 0.25) for at in range(count)]
    return [bit_masks.draw(*given, at, width, 0.25) for at in range(count)] if kind == "bits" else booleans, booleans


@kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width", "rank", "count"), SHAPES)
def test_the_three_matmuls(rows, width, rank, count, kind, dtype):
    torch.manual_seed(0)
    x, earlier = torch.randn(2, rows, width + 8, device=DEVICE).to(dtype)[..., :width]
    ranks, (masks, booleans) = count * rank, masks_of(kind, count, rows, width)
    a, grad = (torch.randn(size, device=DEVICE).to(dtype) / 8 for size in ((ranks, width), (rows, 2 * ranks)))
    grad, out = grad[:, ranks:], grad.new_zeros(rows, 3 * ranks)

    def formulas(x, a, grad, earlier):
        adapters = list(zip(booleans, a.split(rank), grad.split(rank, 1), strict=True))
        low_rank = torch.cat([(x * mask) @ a.t() * 0.5 for mask, a, _ in adapters], 1)
        of_x = sum(grad @ a * mask for mask, a, grad in adapters)
        return low_rank, torch.cat([grad.t() @ (x * mask) for mask, _, grad in adapters]), of_x, of_x + earlier

    with mock.patch.object(masked, "apply", side_effect=AssertionError):
        masked.low_rank(out[:, ranks : 2 * ranks], x, masks, a, 0.5)
        totals = None, earlier.contiguous().clone()
        of_x = [masked.add_gradient_of_x(total, grad, a.split(rank), masks) for total in totals]
        ours = out[:, ranks : 2 * ranks], masked.gradient_of_a(x, masks, grad).to(dtype), *of_x
    exact = formulas(*(y.double() for y in (x, a, grad, earlier)))
    for at, results in enumerate(zip(ours, formulas(x, a, grad, earlier), exact, strict=True)):
        assert_accurate(*results, f"result {at}")
    assert not out[:, :ranks].any() and not out[:, 2 * ranks :].any()


@kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_dropped_nan_spreads_as_in_stock(kind, dtype):
    x, a, out = (torch.ones(size, dtype=dtype, device=DEVICE) for size in ((2, 32), (4, 32), (2, 4)))
    x[0, 3] = torch.nan
    masks = [x == 1 if kind == "bytes" else torch.tensor([[~8], [-1]], dtype=torch.int32, device=DEVICE)]
    masked.low_rank(out, x, masks, a, 1.0)
    assert out[0].isnan().all() and (out[1] == 32).all()
    of_x = masked.add_gradient_of_x(None, out, [a], masks)
    assert of_x[0].isnan().all() and (of_x[1] == 128).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [8, 200, 1100])
def test_bits_are_applied_where_cublas_does_the_matmuls(width, dtype):
    (bits,), (booleans,) = masks_of("bits", 1, 5, width)
    x = torch.randn(5, width + 8, device=DEVICE).to(dtype)[:, :width]
    assert torch.equal(masked.apply(x, bits), x * booleans)


def test_a_mask_holds_philoxs_numbers():
    """Philox's published answer for a zero key and counter is 6627e8d5, e169c58d, bc57ac4c, 9b00dbd8."""
    mask = torch.empty(4096, dtype=torch.bool, device=DEVICE)
    for share, first in ((0.5, [1, 0, 0, 0]), (0.7, [1, 0, 0, 1]), (0.8, [1, 0, 1, 1])):
        dropout.fill(mask, 1 - share, 0, 0, dropout.Dealing(256, 8, 4))
        assert mask[:4].tolist() == first and abs(mask.float().mean() - share) < 0.03


def test_a_mask_with_gaps_between_its_rows_gets_the_same_numbers():
    whole, dense = (torch.zeros(3, length, 40, dtype=torch.bool, device=DEVICE) for length in (48, 37))
    for mask in (whole[:, :37], dense):
        dropout.fill(mask, 0.3, 5, 8, dropout.Dealing(256, 8, 4))
    assert dense.any() and torch.equal(whole[:, :37], dense) and not whole[:, 37:].any()


@pytest.fixture
def emulated(monkeypatch):
    """Emulates the generator, the sync debug mode and torch's dropout on a GPU of 256 threads."""
    if (device := torch.device(DEVICE)).type == "cuda":
        pytest.skip("Triton's compiler needs the GPU's real properties")
    state, fill, equal = SimpleNamespace(offset=0, mode=0, by_torch=0), dropout.fill, torch.equal

    def native_dropout(x, rate, is_training):
        fill(mask := torch.empty_like(x, dtype=torch.bool), rate, 7, state.offset, dropout.Dealing(256, 8, 4))
        state.offset, state.by_torch = state.offset + -(-x.numel() // 1024) * 4, state.by_torch + 1
        return None, mask

    def synchronising_equal(a, b):
        assert not state.mode, "called a synchronizing CUDA operation"
        return equal(a, b)

    generator = mock.Mock(initial_seed=lambda: 7, get_offset=lambda: state.offset)
    generator.set_offset = lambda offset: setattr(state, "offset", offset)
    properties = SimpleNamespace(multi_processor_count=1, max_threads_per_multi_processor=256)
    monkeypatch.setattr(dropout, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(dropout, "describe_device", lambda device: SimpleNamespace(is_nvidia=True))
    monkeypatch.setattr(dropout, "dealing_of", functools.cache(dropout.dealing_of.__wrapped__))
    monkeypatch.setattr(torch, "native_dropout", native_dropout)
    monkeypatch.setattr(torch, "equal", synchronising_equal)
    monkeypatch.setattr(torch.cuda, "default_generators", {device.index: generator})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state.mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(state, "mode", mode))
    state.expected = [native_dropout(torch.empty(4096, device=device), 0.5, True)[1].tolist() for _ in range(3)]
    state.offset = state.by_torch = 0
    state.draw = lambda: dropout.draw_mask(torch.Size([4096]), torch.bfloat16, device, 0.5).tolist()
    return state


def test_the_first_draw_is_allowed_under_sync_debug_mode(emulated):
    emulated.mode = 2
    assert [emulated.draw() for _ in range(3)] == emulated.expected
    assert (emulated.offset, emulated.mode, emulated.by_torch) == (48, 2, 1)


@pytest.mark.parametrize(("shape", "is_in_place"), [((4, 16, 64), True), ((4, 512, 2), False), ((4, 2, 8, 64), False)])
def test_a_mask_is_drawn_into_a_longer_buffer(emulated, shape, is_in_place):
    out = torch.zeros(shape[0], shape[1] + 1, *shape[2:], dtype=torch.bool)[:, :-1]
    mask = dropout.draw_mask(out.shape, torch.bfloat16, out.device, 0.5, out)
    assert (mask is out) == is_in_place and mask.flatten().tolist() == emulated.expected[0]


def test_torch_draws_the_mask_if_a_later_launch_fails(emulated):
    first = emulated.draw()
    with mock.patch.object(dropout, "fill", side_effect=KernelError):
        second = emulated.draw()
    assert [first, second, emulated.draw()] == emulated.expected and emulated.offset == 48


def test_a_draw_during_another_threads_launch_gets_its_own_numbers(emulated):
    first, fill, between = emulated.draw(), dropout.fill, []

    def interrupted(*args):
        with mock.patch.object(dropout, "fill", fill):
            between.append(emulated.draw())
        return fill(*args)

    with mock.patch.object(dropout, "fill", interrupted):
        second = emulated.draw()
    assert [first, second, *between] == emulated.expected and emulated.offset == 48


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**64 - 3, 2**34 - 8), (2**31 + 5, 2**33 + 4)])
def test_masks_and_the_generator_are_torchs(dtype, seed, offset):
    def draws(draw):
        generator.manual_seed(seed).set_offset(offset)
        shapes = [(1024, 2048), (1, 4301, 2048), (3, 1111, 6144), (2053, 1032), (2049, 1027), (5, 8)]
        return [(draw(torch.Size(shape), rate), generator.get_offset()) for shape in shapes for rate in (0.05, 0.6)]

    device, generator = torch.device("cuda", 0), torch.cuda.default_generators[0]
    expected = draws(
        lambda shape, rate: torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), rate, True)[1]
    )
    assert dropout.dealing_of(device, dtype) is not None
    with mock.patch.object(dropout, "fill", wraps=dropout.fill) as fill:
        ours = draws(lambda shape, rate: dropout.draw_mask(shape, dtype, device, rate))
    assert fill.call_count == 8
    assert all(torch.equal(a[0], b[0]) and a[1] == b[1] for a, b in zip(ours, expected, strict=True))
