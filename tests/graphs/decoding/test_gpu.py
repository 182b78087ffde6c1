"""Long generations, memory and streams, with the default policy."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.core.threads import in_fresh_thread
from liger_autopatch.graphs.decoding import runs
from liger_autopatch.ops.attention import decoding
from tests.graphs.decoding.harness import Loop, assert_like_stock, cache_of, model_of
from tests.support.compare import assert_accurate
from tests.support.decoding import decoded, generate, graphs, prompts

pytestmark = pytest.mark.gpu
EARNING = runs.EARNING


@pytest.fixture
def mini(monkeypatch):
    monkeypatch.setattr(runs, "EARNING", EARNING)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = Qwen3Config(
        vocab_size=1000, num_hidden_layers=4, max_position_embeddings=2**20, initializer_range=0.05, **sizes
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config).eval()


def test_greedy_and_sampled_tokens_in_fp32_are_stocks(mini):
    def texts():
        torch.manual_seed(0)
        return [generate(mini, prompts((40, 17, 33)), 150, do_sample=samples).tolist() for samples in (False, True)]

    expected = texts()
    la.activate("all")
    assert texts() == expected and decoded() >= 4 * 290


def test_4096_tokens_after_8192_take_memory_in_proportion_and_give_it_back(mini):
    model, batch = mini.bfloat16(), prompts((8192, 7000))
    la.activate("all")
    generate(model, batch, 64)
    gc.collect()
    before, peaks = torch.cuda.memory_allocated(), []

    def watch(input_ids, scores):
        peaks.append(torch.cuda.max_memory_allocated() - before)
        torch.cuda.reset_peak_memory_stats()
        watch.last = scores
        return scores

    outputs = generate(model, batch, 4096, logits_processor=[watch], return_dict_in_generate=True)
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache_of(outputs).layers)
    # Slabs have an eighth to spare, and one of the four layers has two while it grows.
    assert max(peaks[2:]) < size * (1.125 + 0.25) + 2**22 and graphs() == 1 and decoded() >= 4 * 4095
    tokens, mask = outputs.sequences[:1, :-1], None
    del outputs
    assert torch.cuda.memory_allocated() - before < 2**20
    with la.disabled(), torch.no_grad():
        stock, exact = (each(tokens, mask, logits_to_keep=1).logits[:, 0].clone() for each in _widening(model))
    assert_accurate(watch.last[:1].bfloat16(), stock, exact)


def _widening(model):
    yield model
    yield model.float()


def test_another_stream_runs_stock_code():
    def script(model):
        loop, stream = Loop(model), torch.cuda.Stream()
        first = loop.logits()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            later = loop.logits(1)
        stream.synchronize()
        return first, later

    assert_like_stock(script, model_of(), served=2 * 2, reason="another stream")


def test_another_thread_may_draw_random_numbers_during_a_capture(monkeypatch):
    run, drawn = decoding.run, []

    def drawing_meanwhile(*args):
        if torch.cuda.is_current_stream_capturing():
            drawn.append(in_fresh_thread(lambda: torch.rand(3, device="cuda")))
        return run(*args)

    monkeypatch.setattr(decoding, "run", drawing_meanwhile)
    la.activate("decode")
    Loop(model_of()).logits()
    assert decoded() and len(drawn) == 2 and not torch.equal(*drawn)


def test_a_loop_that_runs_far_ahead_of_the_gpu():
    def script(model):
        loop = Loop(model, prompts((6, 6)), attention_mask=None)
        loop.logits()
        torch.cuda._sleep(10**9)
        return loop.logits(40)

    assert_like_stock(script, model_of(), served=2 * 42)
