"""Code that is specific to transformers, PEFT, sharding libraries and other patchers."""
