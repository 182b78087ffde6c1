"""The work around a vision tower for which the GPU waits: its patch embedding, and the positions of its tokens."""
