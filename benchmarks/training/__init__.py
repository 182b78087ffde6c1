"""The models and training steps that are measured."""
