"""The prefill service: computes prompts and holds their pages until they are read."""
