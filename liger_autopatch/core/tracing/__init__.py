"""Finds out what a piece of model code computes, by running it on stand-ins and recording its operations."""
