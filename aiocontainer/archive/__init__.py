"""The ZIP container of `torch.save`."""
