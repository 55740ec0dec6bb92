"""The public functions and their results."""

import sys

lazy import pandas as pd

# reticulate imports its own module `rpytools` when it starts Python.
IS_INSIDE_R = "rpytools" in sys.modules

if IS_INSIDE_R:
    # reticulate 1.46 cannot convert pandas' default string dtype.
    pd.set_option("future.infer_string", False)
