"""The few operations that models are made of, for each back end."""
