"""Fusions across modules work ahead of the call that needs it. Code that changes must still get stock's result."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import liger_autopatch as la
from liger_autopatch.layer.plan import LayerPlans, NoPlan
from tests.support.blocks import Attention, Layer, applied, apply_rotary_pos_emb, assert_like_stock, hidden, ran
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN

FUSIONS = {"residual_norm", "shared_input", "qk_norm_rope"}
repeated = functools.partial(checkpoint, use_reentrant=False)


class ChangingLayer(Layer):
    """It is a plain pre-norm layer when it is recognised, and then does something else."""

    instead = None

    def forward(self, x):
        return Layer.forward.__wrapped__(self, x) if self.instead is None else self.instead(self, x)


class ChangingAttention(Attention):
    instead = None

    def normed(self, x, other=None):
        q = self.q_norm(self.heads(self.q(x)))
        return q, self.k_norm(self.heads(self.k(x if other is None else other)))

    def finish(self, q, k, x):
        v = self.v(x)
        return self.attend(*apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *self.tables(x)), v)

    def forward(self, x):
        return self.finish(*self.normed(x), x) if self.instead is None else self.instead(self, x)


def _second_half(m, x):
    return x + m.mlp(m.second(x))


def _with_a_view_changed(m, x):
    q, k = m.normed(x)
    turned = q.transpose(1, 2)
    q.mul_(2)
    return m.attend(*apply_rotary_pos_emb(turned, k.transpose(1, 2), *m.tables(x)), m.v(x))


def _with_the_input_changed(m, x):
    x = x * 1
    with torch.no_grad():
        q = m.q_norm(m.heads(m.q(x)))
    return m.finish(q, m.k_norm(m.heads(m.k(x.mul_(2)))), x)


def _keys_without_gradient(m, x):
    q = m.q_norm(m.heads(m.q(x)))
    with torch.no_grad():
        k = m.k_norm(m.heads(m.k(x)))
    return m.finish(q, k, x)


def _attention_without_gradient(m, x):
    torch.set_grad_enabled(False)
    branch = m.attention(m.first(x))
    torch.set_grad_enabled(True)
    return _second_half(m, x + branch)


LAYERS = {
    "attention gets no gradient": _attention_without_gradient,
    "the first norm is skipped": lambda m, x: _second_half(m, x + m.attention(x)),
    "the second norm is skipped": lambda m, x: (x := x + m.attention(m.first(x))) + m.mlp(x),
    "the norms are swapped": lambda m, x: (x := x + m.attention(m.second(x))) + m.mlp(m.first(x)),
    "a norm reads another tensor": lambda m, x: _second_half(m, x + m.attention(m.first(x * 2 + 1))),
    "a norm is called twice": lambda m, x: _second_half(m, x + m.attention(m.first(x)) * m.first(x)),
    "a norm's output is changed": lambda m, x: _second_half(m, x + m.attention(m.first(x).mul_(2))),
    "another add comes first": lambda m, x: _second_half(m, (x + x.tanh()) + m.attention(m.first(x))),
    "the add broadcasts": lambda m, x: _second_half(m, x + m.attention(m.first(x)).mean(1, keepdim=True)),
    "the add is of a number": lambda m, x: _second_half(m, x + 1),
    "the branches are parallel": lambda m, x: x + m.attention(m.first(x)) + m.mlp(m.second(x)),
    "the input is returned": lambda m, x: x,
    "the mlp is checkpointed": lambda m, x: (x := x + m.attention(m.first(x))) + repeated(m.mlp, m.second(x)),
    "attention is checkpointed": lambda m, x: _second_half(m, x + repeated(m.attention, m.first(x))),
    "a half is checkpointed": lambda m, x: repeated(_second_half, m, x + m.attention(m.first(x))),
    "an add is checkpointed": lambda m, x: _second_half(m, repeated(lambda x: x + m.attention(m.first(x)), x)),
}
BLOCKS = {
    "keys come from another tensor": lambda m, x: m.finish(*m.normed(x, x.flip(1)), x),
    "keys are never computed": lambda m, x: m.finish(q := m.q_norm(m.heads(m.q(x))), q, x),
    "queries and keys are swapped": lambda m, x: m.finish(*m.normed(x)[::-1], x),
    "queries are scaled first": lambda m, x: m.finish((both := m.normed(x))[0] * 2, both[1], x),
    "queries are also used after": lambda m, x: m.finish(*(both := m.normed(x)), x) + both[0].flatten(2),
    "there is no rotation": lambda m, x: m.attend(*(y.transpose(1, 2) for y in m.normed(x)), m.v(x)),
    "they are passed in a list": lambda m, x: m.out(torch.cat(m.normed(x), -1).flatten(2)[..., :HIDDEN]),
    "a view is changed": _with_a_view_changed,
    "the input is changed": _with_the_input_changed,
    "keys get no gradient": _keys_without_gradient,
    "a projection is checkpointed": lambda m, x: m.finish(m.heads(repeated(m.q, x)), m.heads(m.k(x)), x),
    "the norms are checkpointed": lambda m, x: m.finish(*repeated(m.normed, x), x),
}


def _recognised(module, fusions):
    applied(module)(hidden().requires_grad_())
    assert fusions <= set(ran()), la.report()
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_users_own_layer_gets_every_fusion(dtype):
    assert_like_stock(applied(Layer(), dtype=dtype))
    assert FUSIONS | {"rms_norm", "rope", "swiglu"} == set(ran())


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_with_no_plan_gives_stocks_result_and_keeps_its_norms_kernel(case, monkeypatch):
    layer = _recognised(ChangingLayer(), FUSIONS)
    monkeypatch.setattr(LayerPlans, "find", lambda *_: NoPlan("a test"))
    layer(hidden().requires_grad_())
    layer.instead = LAYERS[case]
    assert_like_stock(layer)
    assert ran()["residual_norm"] == 2 and ran()["rms_norm"] >= 8


@pytest.mark.parametrize("case", LAYERS)
def test_a_planned_layer_that_changes_gives_stocks_result(case):
    layer = _recognised(ChangingLayer(), FUSIONS)
    layer.instead = LAYERS[case]
    assert_like_stock(layer)
    (calls,) = la.report().layers
    assert calls.planned_calls + calls.unplanned_calls > 1 and ran()["rope"] >= 1


def _layer_around(block):
    layer = Layer()
    layer.attention = block
    return layer


@pytest.mark.parametrize("case", BLOCKS)
def test_attention_that_does_not_do_as_guessed_gives_stocks_result(case):
    layer = _recognised(_layer_around(ChangingAttention()), {"shared_input", "qk_norm_rope"})
    layer.attention.instead = BLOCKS[case]
    assert_like_stock(layer)


def test_queries_that_are_kept_hold_the_values_of_their_own_step():
    def keeping(m, x):
        m.kept, k = m.normed(x)
        return m.finish(m.kept, k, x)

    layer = _recognised(_layer_around(block := ChangingAttention()), {"qk_norm_rope"})
    block.instead = keeping
    with la.disabled():
        layer(hidden())
    expected = block.kept
    layer(hidden())
    block.q_norm.weight.data.zero_()
    assert type(block.kept) is torch.Tensor
    torch.testing.assert_close(block.kept, expected)
    assert ran()["qk_norm_rope"] == 1 and ran()["rope"] == 2


CHILDREN = ["first", "second", "mlp", "mlp.gate", "mlp.act", "mlp.down", "attention.k", "attention.q_norm"]
HOOKS = {
    "register_forward_hook": lambda module, args, y: y * 1.5 + 0.1,
    "register_forward_pre_hook": lambda module, args: args[0] * 1.5 + 0.1,
    "register_full_backward_hook": lambda module, grads, _: (grads[0] * 1.5,),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("child", CHILDREN)
def test_a_hook_added_after_the_first_step_fires_once_and_changes_the_result(child, kind):
    layer, calls = _recognised(Layer(), FUSIONS), []
    getattr(layer.get_submodule(child), kind)(lambda *args: calls.append(child) or HOOKS[kind](*args))
    layer(hidden().requires_grad_()).sum().backward()
    assert len(calls) == 1
    assert_like_stock(layer)


def test_a_global_hook_sees_every_module():
    layer, seen = _recognised(Layer(), FUSIONS), []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        layer(hidden().requires_grad_())
    assert sorted(map(id, seen)) == sorted(map(id, layer.modules()))


SWAPS = {
    "first": lambda: nn.LayerNorm(HIDDEN),
    "second": nn.Identity,
    "mlp.act": nn.GELU,
    "mlp.down": lambda: nn.Sequential(nn.Linear(96, HIDDEN), nn.Tanh()),
    "attention.k": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(HIDDEN, HIDDEN)),
    "attention.q_norm": nn.Tanh,
}


@pytest.mark.parametrize("child", SWAPS)
def test_a_child_swapped_after_the_first_step_is_used(child):
    layer = _recognised(Layer(), FUSIONS)
    layer.set_submodule(child, SWAPS[child]().to(DEVICE))
    assert_like_stock(layer)
    assert ran()["swiglu"] + ran()["geglu"] > 1


def test_a_layer_cast_after_the_first_step_keeps_its_kernels():
    layer = _recognised(Layer(), FUSIONS).bfloat16()
    assert_like_stock(layer)
    assert ran()["qk_norm_rope"] > 1


def test_a_copy_of_an_applied_model_is_stock():
    layer = _recognised(Layer(), FUSIONS)
    before = ran()
    copy.deepcopy(layer)(hidden())
    assert ran() == before
