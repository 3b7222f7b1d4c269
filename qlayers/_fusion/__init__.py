"""`fuse`: joining the linears of a model that a trial shows to take the same input."""
