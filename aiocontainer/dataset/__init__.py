"""Batches from many TFRecord files, shared among ranks, in an order that can be resumed."""
