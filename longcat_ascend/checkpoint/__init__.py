"""Checkpoints in the published layout. Only `reader` and `synthetic` import torch, so planning starts at once."""
