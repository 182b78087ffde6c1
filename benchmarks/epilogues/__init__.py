"""An experiment: persistent Triton matrix products that do the next operation in their epilogue."""
