"""The checks that `pdmesh doctor` makes of this machine. Only probes.py loads torch."""
