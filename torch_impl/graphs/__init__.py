"""`torch.compile`: the custom ops that stand for kernels in a graph. Eager calls never use them."""
