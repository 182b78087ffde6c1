"""One file a pattern, each answering "is this that formula, and with which parameters?"."""
