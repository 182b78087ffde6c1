"""The lookup of an embedding whose weight is tied to the output head's."""
