"""Codes as NumPy arrays: bit fields, column maps, and Paddle's and Machete's layouts."""
