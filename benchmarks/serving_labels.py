"""The serving table's row and column names. compare.py writes them, and render.py looks them up."""

AUTO = "pdmesh, `auto`"
NEVER = "pdmesh, `never`"
LLAMA = "llama-server"
VLLM = "vLLM, 1P1D"

CHAT = "chat, tokens/s"
CHAT_LEAD = "`auto`'s lead in chat"
MAX_ITL = "max ITL, ms"
MAX_ITL_LEAD = "`auto`'s lead in max ITL"
LONG_PROMPT_TTFT = "long prompt's TTFT, s"


def llama_with_batch(batch_size: int) -> str:
    return f"{LLAMA} `-b {batch_size}`"
