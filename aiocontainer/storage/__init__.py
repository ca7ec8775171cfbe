"""Storages move bytes and know nothing of formats."""
