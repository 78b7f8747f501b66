"""Arithmetic that several packages use unchanged."""
