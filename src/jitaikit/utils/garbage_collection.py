"""Garbage collector settings for the processes that jitaikit owns: the command line and workers."""

import atexit
import gc


def reduce_gc_frequency() -> None:
    """Raise the collection threshold, and freeze the tracked objects at exit.

    Most objects belong to libraries and live until exit, so scanning them frees little.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
