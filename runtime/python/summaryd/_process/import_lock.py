"""The lock for every import that a logging call makes.

A child that was forked in the middle of another thread's import would wait for it for ever.
"""

import os
import threading

importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
