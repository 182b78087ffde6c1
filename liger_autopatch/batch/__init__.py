"""A batch's layout: its documents, its padding, and the keys that each query sees."""
