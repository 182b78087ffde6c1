"""The training loop and the losses that the jobs share. Nothing here knows of the kernels."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from tests.support.compare import DEVICE
from tests.support.configs import FIRST_SPECIAL_TOKEN
from tests.support.models import tiny_model

STEPS = 3
PADDED_STEPS = 4
# Plain SGD: Adam would hide a gradient of the wrong scale, and blow up one that is only rounding noise.
LEARNING_RATE = 0.1


def llama(**options):
    return tiny_model("llama", **{"use_cache": False, **options})


def batch(seed, rows=2, length=8, device=DEVICE):
    """Rows differ in how many labels they keep, so that a mean of means is not the mean."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(4, FIRST_SPECIAL_TOKEN, (rows, length), generator=generator)
    labels = input_ids.masked_fill(torch.arange(length) < torch.randint(1, 6, (rows, 1), generator=generator), -100)
    return {"input_ids": input_ids.to(device), "labels": labels.to(device)}


def padded(inputs, lengths, on_left=False):
    """Keeps that many tokens of each row. All but the first of them have labels."""
    tokens = inputs["input_ids"]
    lengths, width = torch.tensor(lengths, device=tokens.device)[:, None], tokens.shape[1]
    places = torch.arange(width, device=tokens.device) - (width - lengths if on_left else 0)
    real = (places >= 0) & (places < lengths)
    labels = tokens.where(real & (places > 0), -100)
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}


def _unlabelled(inputs):
    return {name: value for name, value in inputs.items() if name != "labels"}


def own_loss(model, inputs):
    outputs = model(**inputs)
    return outputs.loss, outputs


def only_loss(model, inputs):
    """The script drops the other outputs, as Trainer does."""
    return model(**inputs).loss, None


def written_loss(model, inputs):
    """Cross entropy in the script, which gives the model no labels."""
    outputs = model(**_unlabelled(inputs))
    logits = outputs.logits[:, :-1].float()
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), inputs["labels"][:, 1:].reshape(-1)), outputs


def preference_loss(model, inputs):
    """The first row is preferred to the second, by the sums of their tokens' log-probabilities."""
    outputs, labels = model(**_unlabelled(inputs)), inputs["labels"][:, 1:]
    picked = outputs.logits[:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    chosen, rejected = (picked * (labels != -100)).sum(-1)
    return -F.logsigmoid(0.1 * (chosen - rejected)), outputs


def weights_of(model):
    weights = {name: weight.detach() for name, weight in model.named_parameters() if not weight.is_meta}
    return {name: (w.full_tensor() if isinstance(w, DTensor) else w).cpu().clone() for name, w in weights.items()}


def changes(before, after):
    """The updates are compared, since the weights themselves are mostly their common starting point."""
    return {f"change of {name}": after[name] - before[name] for name in before}


def train(model, loss_of=own_loss, batches=None, read_logits=False, weights=weights_of):
    """With `read_logits`, the last step's logits are read once the optimizer has changed the head."""
    before, losses = weights(model), []
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    for inputs in batches or map(batch, range(STEPS)):
        loss, outputs = loss_of(model, inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    results = {"losses": torch.stack(losses)} | changes(before, weights(model))
    return results | ({"logits": outputs.logits.detach() + 0} if read_logits else {})
