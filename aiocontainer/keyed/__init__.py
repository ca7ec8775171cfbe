"""PyTorch's 2018 container: unnamed records, each found by its offset."""
