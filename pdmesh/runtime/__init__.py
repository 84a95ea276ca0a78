"""What runs inside every process: signals, watchdogs, cgroups and core sharing."""
