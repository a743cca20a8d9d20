"""One conversion: its state, and the stages in their order."""
