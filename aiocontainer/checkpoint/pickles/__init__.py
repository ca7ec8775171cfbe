"""torch's pickles, read without running them and written without torch."""
