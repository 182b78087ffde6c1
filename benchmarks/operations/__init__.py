"""One benchmark for each kernel. To add one, write a function that returns a `Case` and list it in the catalogue."""
