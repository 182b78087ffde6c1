"""For each kernel, how to draw its inputs and how a model spells it in eager PyTorch."""
