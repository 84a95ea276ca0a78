version: 1
name: smollm2-vllm-1p1d
description: vLLM runs on both sides, with unequal block sizes, and the mesh converts between them.
model: HuggingFaceTB/SmolLM2-135M-Instruct

workers:
  engine: vllm
  # If vLLM has an environment of its own, set PDMESH_ENGINE_PYTHON to that environment's python.
  context_length: 2048
  max_total_tokens: 8192
  engine_args: --enforce-eager  # The workers start sooner if they compile nothing.
prefill:
  page_size: 32
decode:
  page_size: 128
gateway:
  local_prefill: never

benchmark:
  input_len: 256
  output_len: 64
  concurrency: 1x4
  requests_per_client: 2
