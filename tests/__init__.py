"""Chooses Triton's interpreter when there is no GPU. It is here so that it runs before any test imports triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
