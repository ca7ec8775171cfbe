"""TFRecord files, their indexes, and the Examples in them."""
