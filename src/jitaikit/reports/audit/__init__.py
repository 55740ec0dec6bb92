"""The text, figures and HTML page of the audit report."""
