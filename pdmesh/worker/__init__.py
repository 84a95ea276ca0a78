"""A worker process: its server, lifecycle and status. It hosts a role, and runs any engine."""
