"""Choose the parts of a model that become engine nodes."""
