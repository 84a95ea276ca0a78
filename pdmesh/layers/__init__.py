"""The layers that the model families are built from."""
