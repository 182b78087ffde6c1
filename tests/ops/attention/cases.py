import torch
import torch.nn.functional as F

from liger_autopatch.batch.layout import Band, Documents, KeyRanges
from liger_autopatch.ops.attention import operation
from liger_autopatch.ops.attention.operation import EmptyRows, Options
from tests.ops.accuracy import Case
from tests.ops.tensors import normal

FORWARD, BACKWARD = ["attention_forward"], ["attention_backward_queries", "attention_backward_keys"]


def ranges_of(mask, batch, queries, keys, device):
    """`mask` takes each query's batch row and position, and the number of keys. It gives `first` and `end`."""
    if isinstance(mask, Banded):
        return mask.ranges(batch, queries, device)
    row, query = torch.meshgrid(*(torch.arange(count, device=device) for count in (batch, queries)), indexing="ij")
    return KeyRanges(*((x + 0 * query).clamp(0, keys).int().contiguous() for x in mask(row, query, keys)), keys)


class Banded:
    """Documents of these lengths, laid end to end over the batch's rows."""

    def __init__(self, lengths, before=None, after=0):
        self.lengths, self.before, self.after = torch.tensor(lengths), before, after

    def ranges(self, batch, queries, device):
        starts, token = F.pad(self.lengths.cumsum(0), (1, 0)), torch.arange(batch * queries)
        first, end = starts[:-1].repeat_interleave(self.lengths), starts[1:].repeat_interleave(self.lengths)
        first = first if self.before is None else first.maximum(token - self.before)
        end = end if self.after is None else end.minimum(token + self.after + 1)
        first, end = (
            (x - token // queries * queries).view(batch, queries).to(device, torch.int32) for x in (first, end)
        )
        documents = Documents(starts.to(device, torch.int32), int(self.lengths.max()))
        return KeyRanges(first, end, queries, Band(documents, self.before, self.after))


def causal(row, query, keys):
    return 0, query + 1


def left_padded(row, query, keys):
    """The padding's own queries see nothing."""
    return 9 + row * keys // 2, query + 1


def sliding(row, query, keys):
    """The first query sees every key, so that a NaN in it reaches as far as under a dense mask."""
    return torch.where(query == 0, 0, query % keys - 20), torch.where(query == 0, keys, query % keys + 3)


def dense(ranges):
    key = torch.arange(ranges.keys, device=ranges.first.device)
    return ((key >= ranges.first[..., None]) & (key < ranges.end[..., None]))[:, None]


def repeated(x, heads):
    return x.repeat_interleave(heads // x.shape[1], 1)


def eager(options, q, k, v, ranges, sinks=None, bias=None):
    """Eager attention, as transformers' models write it."""
    scores = q @ repeated(k, q.shape[1]).mT * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if bias is not None:
        scores = scores + bias
    scores = scores + torch.where(dense(ranges), q.new_zeros(()), torch.finfo(q.dtype).min)
    if sinks is None:
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
    else:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        weights = (scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1].to(v.dtype)
    if options.dropout:
        is_kept = operation.kept(operation.draw_seed(q.device), weights.shape, options.dropout)
        weights = weights * is_kept / (1 - options.dropout)
    return (weights @ repeated(v, q.shape[1])).transpose(1, 2).contiguous()


def sdpa(options, q, k, v, ranges, sinks=None):
    k, v = repeated(k, q.shape[1]), repeated(v, q.shape[1])
    return F.scaled_dot_product_attention(q, k, v, dense(ranges), scale=options.scale).transpose(1, 2).contiguous()


def like_cudnn(options, q, k, v, ranges, sinks=None):
    """A query with no visible key attends to every key."""
    mask = dense(ranges) | ~dense(ranges).any(-1, keepdim=True)
    k, v = repeated(k, q.shape[1]), repeated(v, q.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, scale=options.scale).transpose(1, 2).contiguous()


EMPTY_ROWS = {eager: EmptyRows.MEAN, sdpa: EmptyRows.ZERO, like_cudnn: EmptyRows.ALL}


def attention(
    dtype, rows=(2, 19), keys=43, mask=sliding, heads=(4, 1), size=24, value_size=None, has_sinks=False, stock=eager,
    softcap=None, dropout=0.0, isolates_padding=False,
):  # fmt: skip
    """If `keys` is None, there are as many keys as queries."""
    (batch, queries), keys = rows, rows[1] if keys is None else keys
    options = Options(size**-0.5, softcap, dropout, EMPTY_ROWS[stock], isolates_padding)

    def inputs():
        shapes = {
            "q": (queries, heads[0], size),
            "k": (keys, heads[1], size),
            "v": (keys, heads[1], value_size or size),
        }
        tensors = {name: normal(batch, *shape, dtype=dtype).transpose(1, 2) for name, shape in shapes.items()}
        return tensors | ({"sinks": normal(heads[0], dtype=dtype, mean=1.0)} if has_sinks else {})

    def through(function):
        def call(q, k, v, sinks=None):
            ranges = ranges_of(mask, batch, queries, keys, q.device)
            if not dropout:
                return function(options, q, k, v, ranges, sinks)
            with torch.random.fork_rng(
                [q.device] if q.is_cuda else []
            ):  # All three functions must drop the same weights.
                torch.manual_seed(7)
                return function(options, q, k, v, ranges, sinks)

        return call

    return Case(inputs, through(operation.run), through(stock), through(operation.reference), FORWARD, BACKWARD)


def with_sinks(dtype, width=24, **sizes):
    return attention(dtype, has_sinks=True, heads=(2, 1), size=width, **sizes)
