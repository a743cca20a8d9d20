"""The backends that are hosted in Python. Each imports its library only when it is chosen."""
