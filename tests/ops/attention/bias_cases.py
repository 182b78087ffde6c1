import torch

from liger_autopatch.batch.layout import FlatRows, KeyRanges
from liger_autopatch.ops.attention import operation
from liger_autopatch.ops.attention.operation import Options
from tests.ops.accuracy import Case
from tests.ops.attention.cases import BACKWARD, FORWARD, eager, ranges_of, sliding
from tests.ops.tensors import ON_GPU, normal

LENGTH = 333 if ON_GPU else 41
HEADS, SIZE = 2, 64 if ON_GPU else 16
WITH_BIAS = [*BACKWARD, "attention_backward_bias"]


def heads_of(dtype, batch, length, heads=HEADS):
    return normal(batch, length, heads, SIZE, dtype=dtype).transpose(1, 2)


def case_of(inputs, ranges, options, stock):
    def through(function):
        def call(q, k, v, bias):
            with torch.random.fork_rng([q.device] if q.is_cuda else []):  # All must drop the same weights.
                torch.manual_seed(7)
                return function(options, q, k, v, ranges(q.device), None, bias)

        return call

    return Case(inputs, through(operation.run), through(stock), through(operation.reference), FORWARD, WITH_BIAS)


def biased(dtype, shape=(1, HEADS, LENGTH, LENGTH), keys=LENGTH, mask=sliding, edit=lambda bias: bias, **options):
    def inputs():
        k, v = (heads_of(dtype, 2, keys, 1) for _ in range(2))
        # T5 looks its bias up in a table, which leaves the heads adjacent in memory.
        bias = normal(shape[0], *shape[2:], shape[1], dtype=dtype).permute(0, 3, 1, 2)
        return {"q": heads_of(dtype, 2, LENGTH), "k": k, "v": v, "bias": edit(bias)}

    return case_of(inputs, lambda device: ranges_of(mask, 2, LENGTH, keys, device), Options(0.3, **options), eager)


def flat(dtype, spans=((0, LENGTH), (5, 9), (LENGTH - 20, LENGTH)), spare=0, **options):
    """`spans` are the columns of each row's real tokens. `spare` tokens of bucket padding follow."""
    columns = torch.cat([torch.arange(*span) for span in spans])
    lengths = torch.tensor([end - first for first, end in spans])
    ends, count = lengths.cumsum(0).repeat_interleave(lengths), len(columns)
    tables = ends - lengths.repeat_interleave(lengths), ends, torch.arange(count) - columns
    first, end, origins = (x[None, torch.arange(count + spare).clamp(max=count - 1)].int() for x in tables)

    def inputs():
        tensors = {name: heads_of(dtype, 1, count + spare) for name in "qkv"}
        return tensors | {"bias": normal(1, HEADS, LENGTH, LENGTH, dtype=dtype)}

    def ranges(device):
        rows = FlatRows(origins.to(device), end.to(device))
        return KeyRanges(first.to(device), end.to(device), count + spare, rows=rows)

    def stock(options, q, k, v, ranges, sinks, bias):
        places = torch.cat([columns, columns[-1:].expand(spare)]).to(q.device)
        return eager(options, q, k, v, ranges, sinks, bias[:, :, places][..., places])

    case = case_of(inputs, ranges, Options(0.3, **options), stock)
    return case.wrapped(lambda function: lambda **named: function(**named)[:, :count])
