"""Execution of independent tasks on local cores or a Dask cluster, with checkpoints."""
