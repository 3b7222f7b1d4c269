"""The frameworks make a large heap. Collecting it rarely, and not at exit, saves a quarter of a start."""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
