"""Each checkpoint format, as a tree of references and a way to read and write their bytes."""
