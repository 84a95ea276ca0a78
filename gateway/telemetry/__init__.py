"""The gateway's metrics, request timelines and span attributes."""
