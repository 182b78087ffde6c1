"""Runs jobs in processes of their own: they prepare side by side and are timed one at a time."""
