"""Fits qlayers into other libraries. Each is imported only when it is used."""
