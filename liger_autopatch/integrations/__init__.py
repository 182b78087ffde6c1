"""What is particular to transformers, PEFT, sharding libraries and other patchers."""
