"""The bootstrap service: who is alive, and what each worker offers."""
