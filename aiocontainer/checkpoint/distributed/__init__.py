"""The folders of torch.distributed.checkpoint, without torch."""
