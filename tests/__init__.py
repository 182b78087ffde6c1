"""Process-wide settings. They are here so that the sweep has them too, before anything imports triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A reference is of no use if its convolutions keep only ten bits.
torch.backends.cudnn.allow_tf32 = False
# cuDNN's attention builds a plan for every new shape, which takes far longer than a tiny model's whole test.
torch.backends.cuda.enable_cudnn_sdp(False)
