"""Mixture-of-Transformers linears: text tokens use one weight, and image tokens another."""
