"""Measuring two models on held-out data, and giving a verdict."""
