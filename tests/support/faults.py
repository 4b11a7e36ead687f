"""Stops a write at each of its steps in turn, deterministically.

A step is a change to the file system, as Python's audit events report it.
"""

import errno
import os
import shutil
import sys
from contextlib import contextmanager
from itertools import count

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink"}
_listeners = []


def _on_event(event, arguments):
    if _listeners and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        listener = _listeners.pop()  # so that it does not hear its own changes
        try:
            listener()
        finally:
            _listeners.append(listener)


sys.addaudithook(_on_event)


@contextmanager
def before_each_step(listener):
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def describe_tree(root):
    """Each entry under `root`: the target of a link, the bytes of a file, or None for a folder."""
    return {
        path.relative_to(root).as_posix(): (
            os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        )
        for path in root.rglob("*")
    }


def states_after_a_kill(write, root, copies):
    """Runs `write` once, and returns a copy of the folder `root` for each state that a kill could have left it in."""
    states, seen = [], []

    def keep_state():
        if (tree := describe_tree(root)) not in seen[-1:]:
            seen.append(tree)
            states.append(shutil.copytree(root, copies / str(len(states)), symlinks=True))

    with before_each_step(keep_state):
        write()
    return states


def full_disk():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failing_at_each_step(write, make_error=full_disk):
    """Runs `write` with an error at its first step, then again with one at its second, and so on. Yields after each."""
    for failing_step in count():
        steps = count()

        def fail(steps=steps, failing_step=failing_step):
            if next(steps) == failing_step:
                raise make_error()

        try:
            with before_each_step(fail):
                write()
        except type(make_error()):
            pass
        if next(steps) <= failing_step:
            return
        yield failing_step


def visible_files(folder):
    """What a reader finds: the bytes of each file outside hidden folders, through any link."""
    names = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in names.items() if not name.startswith(".")}
