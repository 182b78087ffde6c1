"""`outputs.logits` is an ordinary tensor to whatever reads it, whenever it does."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import liger_autopatch as la
from liger_autopatch.core.runtime import tl, triton
from liger_autopatch.ops.loss.head.pattern import RECENT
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
from tests.ops.loss.logits.test_user_losses import FUSED as USER_LOSSES
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch


def saved_and_loaded(z):
    file = io.BytesIO()
    torch.save(z, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def with_new_data(z):
    z.data = z.data * 2
    return z


def written_through_a_view(z):
    before = z.clone()
    z[:, 1:].div_(2)
    z[..., 0] = 7
    return z + before


def copied_by_triton(z):
    @triton.jit
    def kernel(SOURCE, TARGET):
        at = tl.program_id(0) * 32 + tl.arange(0, 32)
        tl.store(TARGET + at, tl.load(SOURCE + at))

    z = z[1]
    out = torch.empty_like(z)
    kernel[(z.numel() // 32,)](z, out)
    return out


READERS = {
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "tolist": lambda z: torch.tensor(z.tolist(), dtype=z.dtype),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "save": saved_and_loaded,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "cat": lambda z: torch.cat([z, z.clone()]),
    "data": with_new_data,
    "written": written_through_a_view,
    "reshaped in place": lambda z: z.clone().transpose_(0, 1).unsqueeze_(0) + 1,
    "triton": copied_by_triton,
}


@pytest.mark.parametrize("name", READERS)
def test_read_before_backward(name):
    def code(model, batch):
        outputs = model(**batch)
        return outputs.loss, READERS[name](outputs.logits)

    assert compare(code) == ({FUSED: 1}, 1)


def test_printed(patched):
    model = small()
    la.activate(LOSSES)
    with torch.no_grad():
        ours = repr(model(**tiny_batch(model)).logits)
        with la.disabled():
            assert ours == repr(model(**tiny_batch(model)).logits)


@pytest.mark.parametrize("autocast", [False, True])
def test_read_after_the_optimizers_step_are_the_old_ones(autocast):
    def code(model, batch):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            outputs = model(**batch)
        outputs.loss.backward()
        for parameter in model.parameters():
            parameter.data.add_(1)
        return outputs.logits.detach() + 0

    assert compare(code, small("phi")) == ({FUSED: 1}, 1)


EDITS = {
    "in place": lambda head: [x.detach().mul_(2) for x in head.parameters()],
    "through data": lambda head: [x.data.div_(1.5) for x in head.parameters()],
    "new data": lambda head: [setattr(x, "data", x.data + 1) for x in head.parameters()],
    "loaded": lambda head: head.load_state_dict({name: x + 1 for name, x in head.state_dict().items()}),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("use", ["labels", "no labels", "no backward", "teacher"])
def test_logits_of_a_frozen_head_outlive_an_edit(use, name):
    def code(model, batch):
        model.lm_head.requires_grad_(False)
        with torch.set_grad_enabled(use != "teacher"):
            outputs = model(**batch) if use == "labels" else model(batch["input_ids"])
        if use.endswith("labels"):
            (outputs.loss if use == "labels" else shifted_loss(outputs.logits, batch["labels"])).backward()
        EDITS[name](model.lm_head)
        logits = outputs.logits.detach()
        return logits.logsumexp(-1), logits + 0

    path = compare(code, small("phi"))
    assert path.built == 1 and sum(path.calls.values()) == 1 + use.endswith("labels")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_logits_outlive_an_edit_in_a_forward_of_the_scripts_own(is_frozen):
    model = small()

    class Perturbing(type(model)):
        def forward(self, input_ids, labels=None):
            first = super().forward(input_ids).logits
            self.lm_head.weight.data.mul_(2)
            return first.detach(), super().forward(input_ids).logits.detach()

    model.__class__ = Perturbing
    model.lm_head.requires_grad_(not is_frozen)
    path = compare(lambda model, batch: [z.logsumexp(-1) for z in model(batch["input_ids"])], model)
    assert path == ({UNLABELLED: 2}, 0)


def test_a_step_that_drops_its_logits_copies_a_frozen_head_after_the_loss_and_frees_it(patched, no_collector):
    model, borrowed = small(), []
    weight, stock = model.lm_head.weight.requires_grad_(False), model.loss_function

    def loss_function(logits, **kwargs):
        borrowed.append(logits.state.source.operands.terms[0].weight.is_set_to(weight))
        return stock(logits, **kwargs)

    model.loss_function = loss_function
    outputs = model(**tiny_batch(model))
    loss, copied = outputs.loss, weakref.ref(outputs.logits.state.source.operands.terms[0].weight.untyped_storage())
    del outputs
    assert borrowed == [True] and copied() is None and loss.requires_grad


def test_materialised_in_the_grad_mode_of_creation():
    def code(model, batch):
        logits = model(**batch).logits
        with torch.inference_mode():
            logits.sin()
        return logits.cos()

    assert compare(code) == ({FUSED: 1}, 1)


def test_a_loss_after_a_write_sees_it():
    def loss(z, y):
        z[..., :4] = -torch.inf
        return shifted_loss(z, y)

    assert compare(of_logits(loss)) == ({}, 1)


def test_what_accelerate_does_to_outputs_stays_deferred():
    def code(model, batch):
        outputs = model(**batch)
        outputs.logits.float().to(DEVICE).clone().detach()
        return outputs.loss + shifted_loss(outputs.logits.float(), batch["input_ids"])

    assert compare(code, small(dtype=torch.bfloat16)) == ({FUSED: 2}, 0)


def retained(outputs):
    outputs.logits.retain_grad()
    outputs.loss.backward()
    return outputs.logits.grad


def hooked(outputs):
    outputs.logits.register_hook(lambda grad: grad.clamp(min=0))
    return outputs.loss


def backward_to_logits(outputs):
    outputs.loss.backward(inputs=[outputs.logits])
    return outputs.logits.grad


@pytest.mark.parametrize(
    "watch", [retained, hooked, backward_to_logits, lambda outputs: torch.autograd.grad(outputs.loss, outputs.logits)]
)
def test_gradient_of_the_logits_takes_the_dense_route(watch):
    assert compare(lambda model, batch: watch(model(**batch))) == ({FUSED: 1}, 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.view_as(z)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z * z

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [Reversed, Squared])
def test_custom_function_keeps_its_gradient(function):
    assert compare(of_logits(lambda z, y: shifted_loss(function.apply(z), y))) == ({}, 1)


class PreBackwardFunctionForModule(torch.autograd.Function):
    """As ZeRO-3 puts on every module's output."""

    @staticmethod
    def forward(ctx, z):
        return z.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_loss_is_fused_through_a_sharding_function():
    model = small()
    model.lm_head.register_forward_hook(lambda module, args, z: PreBackwardFunctionForModule.apply(z))
    assert compare(lambda model, batch: model(**batch).loss, model) == ({FUSED: 1}, 0)


def on_plain_tensors(graph, examples):
    """Like inductor's kernels, which read memory directly, without the wait for a compiler."""

    def run(*args):
        assert DeferredLogits not in map(type, args)
        return graph(*args)

    return make_boxed_func(run)


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (None, {}),
        (1, {"fullgraph": True}),
        (1, {"fullgraph": True, "dynamic": True}),
        pytest.param(1, {"fullgraph": True, "backend": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_compiled_loss_function(start, options):
    def tempered(z, y):
        return shifted_loss(z / 2, y)

    def twice(loss):  # compiled, then from the cache
        code = of_logits(lambda z, y: loss(z[:, start:], y[:, start:]) if start else loss(z, y))
        return lambda model, batch: code(model, batch) + code(model, batch)

    torch.compiler.reset()
    compiled = torch.compile(tempered, **{"backend": aot_autograd(fw_compiler=on_plain_tensors), **options})
    assert compare(twice(compiled), reference=twice(tempered)) == ({}, 2)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["shifted", "grpo", "entropy", "log-softmax written out", "confidence"])
def test_nothing_waits_for_the_collector(name, backward, no_collector):
    model = small(tie_word_embeddings=True)
    batch = tiny_batch(model)
    activate_afresh(f"{LOSSES},tied_embedding")
    outputs = model(**batch)
    source = outputs.logits.state.source
    held = [
        weakref.ref(x) for x in (source, outputs.logits.state.head, source.operands.terms[0].weight.untyped_storage())
    ]
    loss = (
        outputs.loss + USER_LOSSES[name](outputs.logits, batch["input_ids"])[0 if name == "confidence" else ...].sum()
    )
    if backward:
        loss.backward()
    del outputs, source, loss
    assert [reference() is None for reference in held] == [True] * 3


def test_detached_logits_let_go_of_the_graph(patched, no_collector):
    model = small()
    logits = model(**tiny_batch(model)).logits
    graph, logits = weakref.ref(logits.state.head), logits.detach()
    assert type(logits) is DeferredLogits and graph() is None


def test_rows_kept_from_every_batch_do_not_each_keep_the_head(patched):
    model = small()
    la.activate(LOSSES)
    batches = [tiny_batch(model, seed=seed) for seed in range(RECENT + 2)]
    with torch.no_grad(), counting_builds() as builds:
        kept = [model(**batch).logits[:, -1].clone() for batch in batches]
        assert builds.call_count == 2 and kept[0].state.source.is_dense
        with la.disabled():
            assert torch.equal(kept[0], model(**batches[0]).logits[:, -1])
