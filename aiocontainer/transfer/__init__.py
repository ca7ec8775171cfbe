"""Plans, overlaps, bounds and checks every read and write, between any format and any storage."""
