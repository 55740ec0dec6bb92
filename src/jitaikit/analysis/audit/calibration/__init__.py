"""Type I error and power of the audit, estimated by simulation."""
