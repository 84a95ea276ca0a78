"""Hands a prompt's KV cache from a prefill worker to a decode worker, whatever their engines.

    prefill worker                                            decode worker
    server.py    ◀── Handshake and Prefill, over gRPC ──▶     client.py
    sending.py       drive protocol/, which does no I/O       receiving.py, pacing.py
    agent.py     ◀── decode reads, through transport/ ───     agent.py, by connection.py

plan/ says which bytes each rank reads. An engine supplies only what interface.py describes: its
ranks, the pages of a prompt, and word of its progress. Nothing here imports an engine, a model or
a worker.
"""
