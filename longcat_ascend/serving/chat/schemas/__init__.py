"""A tool's JSON Schema: what it means, and the grammar that enforces it."""
