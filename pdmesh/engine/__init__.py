"""interface.py and request.py are what a worker needs of any engine.

The rest is pdmesh's own engine, which builtin.py starts. Each replica has an engine core, which
admits requests and has scheduler/ plan each step. Its executor/ then has runner/ compute that step
on the ranks.
"""
