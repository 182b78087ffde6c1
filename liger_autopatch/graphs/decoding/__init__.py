"""`decode`: runs the layers of a one-token call as CUDA graphs. The rest of the model, and `generate`, stay stock."""
