"""Run an R script inside this Python process: python embedded_r.py R_HOME SCRIPT.

reticulate normally loads Python's shared library, which some installations lack. In a process
that already runs Python, it uses that interpreter instead.
"""

import ctypes
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    os.environ["R_HOME"], script = sys.argv[1:]
    # PyDLL keeps the GIL during a call, which reticulate expects of its host.
    library_path = next(Path(os.environ["R_HOME"], "lib").glob("libR.*"))
    library = ctypes.PyDLL(library_path, ctypes.RTLD_GLOBAL)
    arguments = [b"R", b"--no-echo", b"--no-save", os.fsencode(f"--file={script}")]
    library.Rf_initialize_R(len(arguments), (ctypes.c_char_p * len(arguments))(*arguments))
    library.Rf_mainloop()
