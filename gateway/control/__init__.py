"""Changes to a running mesh: scaling it, draining workers, and switching their roles."""
