"""The adapter that makes an operation's plain functions an autograd node."""
