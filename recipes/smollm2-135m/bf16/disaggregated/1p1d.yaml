version: 1
name: smollm2-1p1d
description: Two cores are enough. The sweep compares local_prefill never with auto.
model: HuggingFaceTB/SmolLM2-135M-Instruct

prefill:
  count: 1
decode:
  count: 1

benchmark:
  input_len: 256
  output_len: 64
  concurrency: 1x4x8
  requests_per_client: 2

sweep:
  gateway.local_prefill: [never, auto]
