"""Other engines, each behind the interface in engine/interface.py."""
