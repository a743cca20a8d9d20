"""Choose among candidates: the profiles of a node, and whether its engine is kept."""
