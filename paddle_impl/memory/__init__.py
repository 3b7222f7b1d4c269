"""Where a Paddle tensor's memory is, and other ways to look at it."""
