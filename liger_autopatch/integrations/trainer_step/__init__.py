"""`trainer`: does the bookkeeping of a Trainer step with less CPU time and fewer waits for the GPU."""
