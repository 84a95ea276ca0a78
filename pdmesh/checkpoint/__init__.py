"""Finding and identifying a model's files, without loading torch."""
