version: v2
lint:
  use: [STANDARD, COMMENTS]
  # Services are named for their roles: Bootstrap, Prefill, Decode, Inference.
  except: [SERVICE_SUFFIX]
breaking:
  use: [FILE]
