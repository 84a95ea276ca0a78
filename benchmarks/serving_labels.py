"""The comparisons' row and column names. compare.py writes them, and render.py looks them up."""

CHAT = "chat, tokens/s"
MAX_ITL = "max ITL, ms"
LONG_PROMPT_TTFT = "long prompt's TTFT, s"
BEST_PEER = "best peer"
RATIO = "ratio"
SMALL_BATCH = 16


def pdmesh(precision_name: str) -> str:
    return f"pdmesh, {precision_name}"


def llama(gguf_type: str, batch_size: int | None = None) -> str:
    return f"llama-server {gguf_type}" + (f" `-b {batch_size}`" if batch_size else "")
