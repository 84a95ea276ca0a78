version: 1
name: smollm2-two-models
description: One gateway serves a disaggregated model and an aggregated one, each under its own name.

x-large: &large {model: HuggingFaceTB/SmolLM2-360M-Instruct, served_model_name: large}

prefill: {<<: *large, name: large-prefill}
decode: {<<: *large, name: large-decode}
aggregated:
  name: small
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  served_model_name: small
  sampling_defaults: openai

benchmark:
  model: small
  input_len: 128
  output_len: 32
  concurrency: 4
