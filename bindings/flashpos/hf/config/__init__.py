"""Reading and writing the position encoding in a transformers config."""
