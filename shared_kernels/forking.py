"""Makes a fork wait for other threads to finish importing and compiling.

A child inherits the locks that those take, but not the threads that would release them. So every
import inside a function, and every call of a compiler, stands in `with no_fork:`.
"""

import logging  # noqa: F401  Imports need its lock, which its earlier hook then takes only after ours.
import os
import threading

no_fork = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
