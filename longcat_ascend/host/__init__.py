"""Host memory and local processes."""
