"""The personalisation audit: scores, null environments, p-values and calibration."""
