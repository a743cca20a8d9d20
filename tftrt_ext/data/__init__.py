"""A user's data as checked batches, and TF Serving's warm-up records."""
