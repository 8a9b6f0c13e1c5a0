"""What summaryd does to the process that it runs in: patches, the guard, endings, one thread."""
