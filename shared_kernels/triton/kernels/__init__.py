"""Device code. Every address is a 64-bit sum, and every access past an edge is masked."""
