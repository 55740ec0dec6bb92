"""The live trial service: its event log, policies, HTTP server and export."""
