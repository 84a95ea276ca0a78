version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/pdmesh/v1/inference.proto, ../../proto/pdmesh/v1/sampling.proto]
plugins:
  - local: protoc-gen-es
    out: src/gen
    opt: [target=ts, import_extension=js]
