"""Measures how closely drygpu follows CUDA. See docs/fidelity.md."""
