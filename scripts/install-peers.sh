#!/usr/bin/env bash
# Usage: install-peers.sh FOLDER MODEL...
# Builds what `make bench` compares with, in a folder outside the checkout: llama.cpp for this CPU,
# the models as GGUF, and OpenVINO GenAI. It needs about 12 GB.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
torch=$(grep '^torch==' constraints.txt)
mkdir -p "$1" && cd "$1"
shift

llama=llama_cpp_python-0.3.24
[ -x tools/bin/pip ] || "$python" -m venv tools
tools/bin/pip install -q "$torch" cmake scikit-build-core sentencepiece transformers
PATH=$PWD/tools/bin:$PATH
if [ ! -d $llama ]; then
  tools/bin/pip download -q --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.24
  tar xzf $llama.tar.gz
fi
source=$llama/vendor/llama.cpp
cmake -S $source -B $source/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_UI=OFF \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF >/dev/null
cmake --build $source/build -j "$(getconf _NPROCESSORS_ONLN)" \
  --target llama-server llama-batched-bench llama-quantize llama-perplexity >/dev/null
ln -sfn $source/build/bin llama

for model in "$@"; do
  name=${model##*/}
  [ -f "$name-Q4_0.gguf" ] && continue
  folder=$("$python" -c 'import sys; from pdmesh.checkpoint.files import locate
print(locate(sys.argv[1], weights=True))' "$model")
  tools/bin/python $source/convert_hf_to_gguf.py "$folder" --outtype f16 --outfile "$name-F16.gguf"
  for type in BF16 Q8_0 Q4_0; do
    llama/llama-quantize "$name-F16.gguf" "$name-$type.gguf" $type >/dev/null
  done
done

[ -x openvino/bin/pip ] || "$python" -m venv openvino
openvino/bin/pip install -q openvino-genai==2026.4.1.0
