"""Sampling parameters and grammars. The gateway uses them too, so they load no torch."""
