"""`paddle.jit.to_static`."""
