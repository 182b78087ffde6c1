"""The stacks on one GPU, with compiled kernels."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.integrations.compiling import compiled_training
from tests.integrations.loops import (
    LEARNING_RATE,
    STEPS,
    batch,
    changes,
    llama,
    own_loss,
    train,
    weights_of,
    written_loss,
)
from tests.integrations.offloading import offloaded_training
from tests.integrations.runs import BODY, LOGPROBS, LOSS, compare, compare_in_half_precision
from tests.integrations.trainers import make_trainer, results_of
from tests.support.compare import DEVICE

pytestmark = pytest.mark.gpu


def test_trainer_with_checkpointing_and_accumulation(tmp_path):
    def job(dtype, seed):
        options = {"bf16": dtype == torch.bfloat16, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}
        return results_of(make_trainer(llama(tie_word_embeddings=True), tmp_path, seed, **options))

    run = compare_in_half_precision(job, torch.bfloat16)
    run.assert_ran(*BODY)
    run.assert_fused()


def test_fp16_with_a_loss_scaler():
    """The first step overflows on purpose: the scaler must see that, skip the step and back off."""

    def job(dtype, seed):
        model, is_half = llama(), dtype == torch.float16
        before, optimizer, losses = weights_of(model), torch.optim.SGD(model.parameters(), LEARNING_RATE), []
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**40, backoff_factor=2.0**-30, enabled=is_half)
        for step in range(0 if is_half else 1, 1 + STEPS):
            with torch.autocast(DEVICE.type, torch.float16, enabled=is_half):
                loss = model(**batch(10 * seed + step)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())
        assert not is_half or scaler.get_scale() == 2.0**10
        return {"losses": torch.stack(losses[-STEPS:])} | changes(before, weights_of(model))

    run = compare_in_half_precision(job, torch.float16)
    run.assert_ran(*BODY)
    run.assert_fused()


def test_device_map_with_cpu_offload(tmp_path):
    run = compare(lambda: offloaded_training(tmp_path, "cpu"))
    run.assert_same()
    run.assert_ran(*BODY, LOSS)


@pytest.fixture
def process_group():
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def _sharded(dtype):
    model = llama()
    for unit in (*model.model.layers, model):
        fully_shard(unit, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return model


def test_fsdp2_with_logits_read_after_the_step(process_group):
    run = compare(lambda: train(_sharded(torch.float32), own_loss, read_logits=True))
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
    assert len(run.full_logits) == 1


def test_fsdp2_in_bf16_with_a_written_loss(process_group):
    def job(dtype, seed):
        return train(_sharded(dtype), written_loss, [batch(10 * seed + step) for step in range(STEPS)])

    run = compare_in_half_precision(job, torch.bfloat16)
    run.assert_ran(*BODY)
    run.assert_fused(LOGPROBS)


def test_compile_with_inductor():
    run = compare(lambda: compiled_training("inductor", num_hidden_layers=1))
    run.assert_same()
    assert run.ours["graphs"] == 1
    assert "torch.compile" in run.reasons("rms_norm")


def test_a_whole_step_in_a_cuda_graph():
    """Replays take other labels than the capture did, with other rows ignored."""

    def job():
        model, inputs, losses = llama(tie_word_embeddings=True), batch(0), []
        before, optimizer = weights_of(model), torch.optim.SGD(model.parameters(), LEARNING_RATE)
        # Given no mask, transformers picks another attention kernel during a capture than during the warm-up.
        length = inputs["input_ids"].shape[1]
        mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril().expand(2, 1, -1, -1).contiguous()

        def step():
            loss = model(**inputs, attention_mask=mask).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                step()
                optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        for seed in (1, 2):
            for name, value in batch(seed).items():
                inputs[name].copy_(value)
            graph.replay()
            losses.append(loss.clone())
        return {"losses": torch.stack(losses)} | changes(before, weights_of(model))

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY)
    run.assert_fused()
    assert sum(row["kernel_calls"] for row in run.rows(LOSS)) == 3


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
def test_data_parallel_gathers_the_logits():
    def mean_loss(model, inputs):
        outputs = model(**inputs)
        return outputs.loss.mean(), outputs

    def job():
        model = torch.nn.DataParallel(llama(), device_ids=[0, 0])
        return train(model, mean_loss, [batch(step, rows=4) for step in range(STEPS)], read_logits=True)

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
    assert sum(row["kernel_calls"] for row in run.rows(LOSS)) == 2 * STEPS
