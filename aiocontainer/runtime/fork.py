"""Keeps a forked child's hands off its parent's loops and connections.

They share descriptors with the parent. Collecting one in the child would unregister the parent's sockets
and hang it, so the child keeps them referenced, and untouched, for good.
"""

import ctypes
import os
import weakref

_guarded: weakref.WeakSet[object] = weakref.WeakSet()


def keep_after_fork(owner: object) -> None:
    _guarded.add(owner)


def _pin_inherited() -> None:
    for owner in _guarded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a global would be cleared at exit
    _guarded.clear()


os.register_at_fork(after_in_child=_pin_inherited)
