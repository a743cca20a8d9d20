"""The work of the commands that take a converted model."""
