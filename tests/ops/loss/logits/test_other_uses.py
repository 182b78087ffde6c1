"""What else scripts do to a head or its logits without needing all of them."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical

import liger_autopatch as la
from liger_autopatch.ops.loss.logits.columns import MOST_READS
from liger_autopatch.ops.loss.logits.tensor import DeferredLogits
from tests.ops.loss.logits.harness import (
    FUSED,
    LOSSES,
    UNLABELLED,
    compare,
    counting_builds,
    of_logits,
    shifted_loss,
    small,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch


def softmax_from_the_maximum(z, y):
    weights = (z - z.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).gather(-1, y[..., None]).log()


def categorical(z, y):
    policy = Categorical(logits=z)
    return policy.log_prob(y) + 0.1 * policy.entropy()


def entropy_in_place(z, y):
    with torch.no_grad():
        p = z.softmax(-1)
        p *= z.log_softmax(-1)
        entropy = -p.nan_to_num_().sum(-1)
    return shifted_loss(z, y), entropy


def reranker(z, y):
    last = z[:, -1, :]
    return torch.stack([last[:, 9], last[:, -3]], dim=1).log_softmax(1)[:, 1].exp()


def temperatures(z, y):
    return z / (1 + torch.arange(len(z), device=z.device))[:, None, None]


def changed_afterwards(z, y):
    with torch.no_grad():
        values, indices = z.topk(3)
    values -= z.gather(-1, indices.detach_()).square()
    return values


def clamped_temperature(z, y):
    temperature = torch.full((), 2.0, dtype=z.dtype, device=z.device, requires_grad=True)
    z = z / temperature
    temperature.data.clamp_(max=1)
    return z.amax(-1).detach()  # stock's gradient reads the edit


USES = {
    "checked": lambda z, y: (shifted_loss(z, y), z.isnan().any(), torch.isfinite(z).all(), z.isinf().any(-1)),
    "nansum": lambda z, y: -(z.softmax(-1) * z.log_softmax(-1)).nansum(-1),
    "extremes": lambda z, y: (z.min(-1).values, z.detach().abs().max(), z.amin(-1)),
    "softmax from the maximum": softmax_from_the_maximum,
    "categorical": categorical,
    "nan_to_num": lambda z, y: -(z.softmax(-1) * z.log_softmax(-1)).nan_to_num().sum(-1),
    "entropy in place": entropy_in_place,
    "a temperature for each sample": lambda z, y: shifted_loss(temperatures(z, y), y.where(y > 50, -100)),
    "the same by nll_loss": lambda z, y: F.nll_loss(temperatures(z, y).log_softmax(-1).mT, y, reduction="none"),
    "banned tokens": lambda z, y: z.masked_fill(torch.arange(160, device=DEVICE) < 4, -torch.inf).logsumexp(-1),
    "several indices": lambda z, y: z.log_softmax(-1).gather(-1, torch.stack([y, y // 2, y], -1)),
    "top k": lambda z, y: z.topk(3).values,
    "reranker": reranker,
    "a list of columns": lambda z, y: F.cross_entropy(z[:, -1, [5, 9, 7]].float(), y[:, 0] % 3),
    "a slice of columns": lambda z, y: z[..., 4:9].softmax(-1).mT.reshape(2, -1)[:, ::2] * 1,
    "a column for each sample": lambda z, y: z[torch.arange(2), y[:, 0] % 12, y[:, 1]].sigmoid(),
    "a column of chosen rows": lambda z, y: z[y > 50, 3].exp().sum() + z[torch.arange(2), y[:, 0] % 12, 5],
    "an expanded mask": lambda z, y: z.masked_fill((y > 50)[..., None].expand_as(z), 0).square().sum(-1),
    "broadcast by an expanded factor": lambda z, y: (z[:, :1] * y[:, :1, None].expand(2, 12, 1)).sum(-1),
    "changed in place afterwards": changed_afterwards,
    "a temperature that is clamped afterwards": clamped_temperature,
    "columns as numbers": lambda z, y: torch.tensor([z[0, 0, 1].item(), *z[1, 2, :2].tolist()], dtype=z.dtype),
}


@pytest.mark.parametrize("name", USES)
def test_use_never_builds_the_logits(name):
    if name == "a column of chosen rows" and torch.__version__ < "2.9":
        pytest.skip("this torch refuses a number after a mask of two dimensions")
    path = compare(of_logits(USES[name]))
    assert path.built == 0 and set(path.calls) == {UNLABELLED}


@pytest.mark.parametrize("name", ["checked", "categorical", "a temperature for each sample", "reranker"])
def test_under_autocast(name):
    path = compare(torch.autocast(DEVICE.type, torch.bfloat16)(of_logits(USES[name])))
    assert path.calls and path.built == 0


@pytest.mark.parametrize("name", ["checked", "entropy in place", "reranker"])
def test_in_inference_mode(name):
    path = compare(torch.inference_mode()(of_logits(USES[name])))
    assert path.calls and path.built == 0


def test_a_nan_is_found():
    model = small()
    model.lm_head.weight.data[7, 0] = torch.nan
    activate_afresh(LOSSES)
    logits = model(**tiny_batch(model)).logits
    assert logits.isnan().any() and not logits.isfinite().all() and not logits.state.source.is_dense


@pytest.mark.parametrize(
    "write",
    [lambda x: x.mul_(3), lambda x: x.view(-1).zero_(), lambda x: x.__setitem__(0, 5), lambda x: F.relu(x, True)],
)
def test_a_write_to_a_column_reaches_the_logits(write):
    def loss(z, y):
        write(z[0, :, 7])
        return z.logsumexp(-1)

    assert compare(of_logits(loss)).built == 1


def test_copied_columns_are_computed_at_once(patched):
    model = small()
    logits = model(**tiny_batch(model)).logits
    assert type(logits[:, -1, [3, 4]]) is torch.Tensor and not logits.state.source.is_dense
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match="500"):
            logits[..., [3, 500]]


def test_many_reads_of_columns_build_the_logits_once():
    def read(z, y):
        return torch.tensor([z[..., 3][0, at % 12].item() for at in range(MOST_READS + 5)], dtype=z.dtype)

    assert compare(of_logits(read)) == ({UNLABELLED: MOST_READS}, 1)


def test_a_kept_column_outlives_a_frozen_heads_weight():
    def code(model, batch):
        model.lm_head.requires_grad_(False)
        kept = model(batch["input_ids"]).logits[..., 3].detach()
        model.lm_head.weight.zero_()
        return kept * 1

    assert compare(code).built == 0


@pytest.mark.parametrize("edge", [3, 5])
def test_printing_computes_only_the_rows_shown(edge):
    model = small()
    batch = tiny_batch(model, length=20)
    activate_afresh(LOSSES)
    torch.set_printoptions(edgeitems=edge, precision=3)
    try:
        with torch.no_grad(), counting_builds() as builds:
            outputs = model(**batch)
            texts = repr(outputs.logits), f"{outputs.logits}", str(outputs)
            with la.disabled():
                stock = repr(model(**batch).logits)
    finally:
        torch.set_printoptions(profile="default")
    assert all(stock in text for text in texts) and builds.call_count == (edge != 3)


def test_adding_zero_gives_a_plain_tensor(patched):
    model = small()
    assert type(model(**tiny_batch(model)).logits + 0) is torch.Tensor


@pytest.mark.parametrize("slices", [1, 2])
def test_script_calls_the_body_and_then_the_head(slices):
    def code(model, batch):
        ids = batch["input_ids"]
        hidden = model.model(ids).last_hidden_state
        pairs = zip(hidden.chunk(slices), ids.chunk(slices), strict=True)
        return sum(shifted_loss(model.lm_head(x), y) for x, y in pairs)

    assert compare(code, small(tie_word_embeddings=True)) == ({UNLABELLED: slices}, 0)


def test_a_head_that_the_script_calls_is_left_alone_once_kernels_are_off(patched):
    model = small()
    hidden = model.model(tiny_batch(model)["input_ids"]).last_hidden_state
    assert type(model.lm_head(hidden)) is DeferredLogits
    assert type(model.model.layers[0].mlp.up_proj(hidden)) is torch.Tensor
    with la.disabled():
        assert type(model.lm_head(hidden)) is torch.Tensor
    la.activate("rms_norm")
    assert type(model.lm_head(hidden)) is torch.Tensor


@pytest.mark.parametrize(
    "options",
    [{"trainable_token_indices": [5, 70, 9]}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}],
    ids=["trainable tokens", "weight tying"],
)
def test_pefts_tied_heads(options):
    peft = pytest.importorskip("peft", minversion="0.18")
    model = peft.get_peft_model(small(tie_word_embeddings=True), peft.LoraConfig(target_modules=["q_proj"], **options))
    path = compare(lambda model, batch: model(**batch).loss, model, f"{LOSSES},tied_embedding")
    assert path.built == 0 and path.calls[FUSED] == 1
