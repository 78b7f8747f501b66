"""Sparse multi-head latent attention (MLA), its indexer and its KV caches. Start at `mla.py`."""
