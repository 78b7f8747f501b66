"""One engine's description, its limits and its memory. Nothing here imports torch or vLLM."""
