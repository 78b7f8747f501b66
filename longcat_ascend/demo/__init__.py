"""Serves the toy with the real `vllm serve`, talks to it, and compares its answers with the CPU reference."""
