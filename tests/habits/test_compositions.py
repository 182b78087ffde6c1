"""Habits of training code, composed at random: wherever stock runs, the kernels give its gradients."""

import contextlib
import functools
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import liger_autopatch as la
from tests.habits.harness import assert_like_stock, model_of, new_tensors, noise_like, offloading, results_of, with_lora
from tests.support.graphs import forced_replay

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

LAYER = "model.layers.1"
INNER = "input_layernorm post_attention_layernorm self_attn.q_proj self_attn.v_proj self_attn.o_proj mlp mlp.down_proj"
PLACES = [*(f"{LAYER}.{name}" for name in INNER.split()), LAYER, "model.norm", "lm_head"]


def _first(value):
    return value[0] if isinstance(value, tuple) else value


def _scale_output(module, kept):
    module.register_forward_hook(lambda _, __, y: (y[0] * 0.5, *y[1:]) if isinstance(y, tuple) else y * 0.5)


def _scale_input_gradient(module, kept):
    def hook(_module, args):
        if args[0].requires_grad:
            args[0].register_hook(lambda grad: grad * 0.5)

    module.register_forward_pre_hook(hook)


def _keep_input(module, kept):
    module.register_forward_pre_hook(lambda _, args: kept.append(args[0]))


def _keep_output(module, kept):
    module.register_forward_hook(lambda _, __, y: kept.append(_first(y)))


def _scale_parameter_gradients(module, kept):
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad: grad * 0.5)


HOOKS = [_scale_output, _scale_input_gradient, _keep_input, _keep_output, _scale_parameter_gradients]


def _edit_kept(run, kept):
    for tensor in kept:
        run.edit(tensor)


def _edit_trainable_matrices(run, kept):
    for parameter in run.model.parameters():
        if parameter.requires_grad and parameter.ndim == 2:
            run.edit(parameter)


def _swap_matrices(run, kept):
    for parameter in run.model.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data + 8 * noise_like(parameter)


def _evaluate(run, kept):
    with torch.no_grad():
        run.model(**run.batch)


def _switch_to_eval(run, kept):
    run.model.eval()


CHANGES = [_edit_kept, _edit_trainable_matrices, _swap_matrices, _evaluate, _switch_to_eval]


def _watch_cache(run, outputs):
    cache = outputs.get("cache") or outputs.get("past_key_values")
    return [] if cache is None else [cache.layers[0].keys, cache.layers[1].values]


def _watch_attention(run, outputs):
    return [vars(run.model.get_submodule(f"{LAYER}.self_attn")).pop("weights")]


def _keep_attention_weights(model):
    module = model.get_submodule(f"{LAYER}.self_attn")

    class Keeping(type(module)):
        def forward(self, *args, **kwargs):
            output, self.weights = super().forward(*args, **kwargs)
            return output, None

    model.set_attn_implementation("eager")
    module.__class__ = Keeping


WATCHES = [_watch_cache, _watch_attention]


def _read_after_a_reload(run, logits):
    run.model.load_state_dict({name: 2 * value for name, value in run.model.state_dict().items()})
    return logits + 0


def _read_after_an_edit_of_the_head(run, logits):
    run.model.lm_head.weight.data.div_(1.5)
    return logits + 0


def _keep_rows(run, logits):
    rows = [logits[0, -1].clone(), logits[1, 2].softmax(-1)]
    run.model.lm_head.weight.data.zero_()
    return torch.stack(rows)


READS = [_read_after_a_reload, _read_after_an_edit_of_the_head, _keep_rows]


@dataclass(frozen=True)
class Habits:
    family: str
    precision: str
    lora: str | None
    use_cache: bool
    checkpointing: str | None
    offloads: bool
    hooks: list
    changes: list  # between forward and backward
    loss: str
    fails_at: str | None  # A first try runs out of memory in this module.
    sums_losses: bool
    read: object  # It gets the logits after backward.
    watch: object  # It finds tensors in whose gradients the script is interested.
    is_replayed: bool  # Two steps come first, so that the layers have graphs.

    def train(self, run):
        model, kept = run.model, []
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": self.checkpointing == "reentrant"})
            model.enable_input_require_grads()
        if self.watch is _watch_attention:
            _keep_attention_weights(model)
        for _ in range(2 * self.is_replayed):
            self.forward(run, [])[0].backward()
            model.zero_grad()
        for add, place in self.hooks:
            add(model.get_submodule(place), kept)
        if self.is_replayed and self.hooks:  # A hook splits the layers' run, and they need a step to start afresh.
            self.forward(run, [])[0].backward()
            model.zero_grad()
            kept.clear()
        if self.fails_at:
            self.fail(run, kept)
        with new_tensors() as alive:
            loss, outputs = self.forward(run, kept)
            logits = outputs.logits.detach() if self.read else None
            watched = [x for x in self.watch(run, outputs) if x.requires_grad] if self.watch else []
            list(map(torch.Tensor.retain_grad, watched))
            del outputs
            for change in self.changes:
                change(run, list(kept))
            loss.backward()
            found = run.gradients() | {f"watched {at}": x.grad for at, x in enumerate(watched)}
            if self.read:
                found["logits"] = self.read(run, logits)
            if self.sums_losses:
                found["total"] = sum([loss, loss])
                del logits, kept[:], watched
                labels = [x for x in alive() if x.dtype == torch.int64 and x.numel() == run.batch["labels"].numel()]
                assert self.checkpointing or not labels  # Stock's checkpoints keep the layers' keyword arguments.
        return found

    def forward(self, run, kept):
        with run.autocast(self.precision == "autocast"), offloading() if self.offloads else contextlib.nullcontext():
            return self.loss_of(run, kept)

    def fail(self, run, kept):
        seen = []

        def run_out_of_memory(*_):
            raise torch.OutOfMemoryError

        first, failing = run.model.model.layers[0], run.model.get_submodule(self.fails_at)
        with (
            first.register_forward_hook(lambda _, __, y: seen.append(weakref.ref(_first(y)))),
            failing.register_forward_hook(run_out_of_memory),
            new_tensors(),
        ):
            with contextlib.suppress(torch.OutOfMemoryError):
                self.forward(run, kept)
            kept.clear()
            vars(run.model.get_submodule(f"{LAYER}.self_attn")).pop("weights", None)  # They hold their graph.
            assert [activation() is None for activation in seen] == [True]

    def loss_of(self, run, kept):
        ids, use_cache = run.batch["input_ids"], self.use_cache and not self.checkpointing
        outputs = run.model(ids, labels=run.batch["labels"] if self.loss == "own" else None, use_cache=use_cache)
        if self.loss == "written":
            loss = F.cross_entropy(outputs.logits.flatten(0, 1).float(), ids.flatten())
        elif self.loss == "log-probabilities":
            loss = outputs.logits.float().log_softmax(-1).gather(-1, ids[..., None]).mean()
        else:
            loss = outputs.loss
        return loss + sum(0.1 * tensor.float().mean() for tensor in kept), outputs

    def is_meaningful(self):
        """A recomputation would use the changed weights and inputs, so that no wider run could be compared."""
        return not (self.checkpointing and set(self.changes) - {_evaluate, _switch_to_eval})

    def is_supported(self):
        """docs/limits.md lists this error: the layer would have to run again, and its old weights are gone."""
        changes_weights = not {_edit_trainable_matrices, _swap_matrices}.isdisjoint(self.changes)
        return not (self.is_replayed and self.use_cache and self.watch is _watch_cache and changes_weights)


HABITS = st.builds(
    Habits,
    family=st.sampled_from(["llama", "qwen3", "gemma2"]),
    precision=st.sampled_from(["autocast", "bf16", "fp32"]),
    lora=st.sampled_from([None, "all-linear", r".*\.(q_proj|v_proj)"]),
    use_cache=st.booleans(),
    checkpointing=st.sampled_from([None, None, "non-reentrant", "reentrant"]),
    offloads=st.booleans(),
    hooks=st.lists(st.tuples(st.sampled_from(HOOKS), st.sampled_from(PLACES)), max_size=3),
    changes=st.lists(st.sampled_from(CHANGES), max_size=2, unique=True),
    loss=st.sampled_from(["own", "written", "log-probabilities"]),
    fails_at=st.none() | st.sampled_from(PLACES),
    sums_losses=st.booleans(),
    read=st.sampled_from([None, *READS]),
    watch=st.sampled_from([None, *WATCHES]),
    is_replayed=st.booleans(),
).filter(lambda habits: habits.is_meaningful() and habits.is_supported())


@functools.cache
def _model(family, is_bf16, lora):
    model = model_of(family, 2, dtype=torch.bfloat16 if is_bf16 else torch.float32)
    return with_lora(model, lora) if lora else model


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_random_habits(examples):
    @hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(HABITS)
    def check(habits):
        model = _model(habits.family, habits.precision == "bf16", habits.lora)
        try:
            with la.disabled():
                results_of(habits.train, model, seed=0)
        except RuntimeError:
            hypothesis.reject()
        with forced_replay() if habits.is_replayed else contextlib.nullcontext():
            assert_like_stock(habits.train, model, {"rms_norm", "rope"}, is_half=habits.precision != "fp32")

    check()
