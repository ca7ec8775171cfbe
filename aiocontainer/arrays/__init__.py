"""Dtypes, aligned memory and, loaded only on demand, torch tensors."""
