"""Autocast, compilation, and the fused network with its kernels."""
