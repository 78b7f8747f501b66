"""Serve LongCat-Flash-Lite-Sparse with vLLM on Huawei Ascend NPUs."""
