"""Engines serve one matrix by one method. `selection` chooses among them."""
