"""An unmodified vLLM as a worker's engine.

    vLLM's front end              its engine core            each of its ranks
    the worker and its role
    engine.py, replica.py  ─────▶ scheduler.py  ───────────▶ connector.py
        │   (vLLM's requests,     withholds blocks, and      tells vLLM when a load or a hold ends
        │    and messages.py)     reports what is computed
        └───────────────── typed calls ────────────────────▶ rank.py: the transfer agent
                                                             logits.py: pdmesh's sampling

The worker starts vLLM (launch.py), or is started inside `vllm serve` (join.py). Either way vLLM
loads one KV connector, and the handoff itself is `kv_transfer`'s.
"""
