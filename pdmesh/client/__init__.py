"""What the command line uses to talk to a gateway."""
