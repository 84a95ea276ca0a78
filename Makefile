PYTHON ?= python3
# Options for `pdmesh up` in `make run`, and for pytest in `make test`.
ARGS ?=
# For `make bench`: where the peers are built, and what is served.
PEERS ?= $(HOME)/.cache/pdmesh/peers
MODELS ?= HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-slow test-model test-install test-rdma test-clients test-cluster test-tools test-gpu test-neon bench simulate chaos soak lint protos release-protos docs screenshots constraints clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt scripts/install.sh $(wildcard pdmesh/kernels/csrc/*)
	PYTHON=$(PYTHON) scripts/install.sh
	@touch $@

run: $(INSTALLED)
	@exec $(BIN)/pdmesh up --sample "In two sentences, why is the sky blue?" $(ARGS)

test: $(INSTALLED)
	@scripts/install-tool.sh grpcurl
	scripts/offline.sh $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The whole matrix of features, and the tests that start many ranks.
test-slow: $(INSTALLED)
	scripts/offline.sh $(BIN)/pytest -m slow $(ARGS)

# grpcurl, Jaeger, Prometheus, Chromium, Node's openai package and the TypeScript client.
test-clients: $(INSTALLED)
	@scripts/install-clients.sh
	scripts/offline.sh $(BIN)/pytest tests/clients $(ARGS)

# A mesh on two Ray nodes in network namespaces, and under Slurm on one node. Needs root.
test-cluster: $(INSTALLED)
	@command -v slurmctld >/dev/null || bash -c \
	  'source scripts/system-packages.sh; system_packages "for Slurm" slurmctld slurmd slurm-client munge'
	scripts/offline.sh $(BIN)/pytest tests/cluster $(ARGS)

# guidellm and lm-eval against the default model.
test-tools: $(INSTALLED)
	[ -d .tools/python ] || $(BIN)/python -m venv .tools/python
	.tools/python/bin/pip install -q $$(grep '^torch==' constraints.txt) guidellm 'lm-eval[api,hf]'
	$(BIN)/python -m tests.model.download
	scripts/offline.sh $(BIN)/pytest tests/tools $(ARGS)

# The default model against transformers, over every transport.
test-model: $(INSTALLED)
	$(BIN)/python -m tests.model.download
	scripts/offline.sh $(BIN)/pytest tests/model $(ARGS)

# Installs the last commit outside the checkout: from a wheel, from git, and without a compiler.
test-install: $(INSTALLED)
	$(BIN)/pytest tests/install $(ARGS)

# Mooncake and NIXL over verbs, in an emulated machine with Soft-RoCE.
test-rdma: $(INSTALLED)
	scripts/rdma-guest.sh env PYTHONPATH=$(CURDIR) $(BIN)/python -m tests.rdma.check

# The Triton kernels, CUDA graphs and whole meshes, on a real GPU.
test-gpu: $(INSTALLED)
	TEST_ON_GPU=1 scripts/offline.sh $(BIN)/pytest tests/gpu -m "" $(ARGS)

# The Arm build of the CPU kernels, in QEMU.
test-neon: $(INSTALLED)
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || bash -c \
	  'source scripts/system-packages.sh; system_packages "for Arm" g++-aarch64-linux-gnu qemu-user'
	$(BIN)/pytest tests/neon $(ARGS)

# pdmesh beside llama.cpp and vLLM. It rewrites the comparisons in docs/performance.md.
bench: $(INSTALLED)
	scripts/install-peers.sh $(PEERS) $(MODELS)
	scripts/offline.sh $(BIN)/python benchmarks/compare.py --peers $(PEERS) --models $(MODELS) $(ARGS)

# The real handoff, scheduling and failover code, through 10,000 seeded schedules of faults.
simulate: $(INSTALLED)
	$(BIN)/python -m tests.simulation $(ARGS)

# Two workers a side under load, through 100 kills, freezes, restarts and partitions.
chaos: $(INSTALLED)
	scripts/offline.sh $(BIN)/pytest tests/endurance/test_chaos.py $(ARGS)

# 10,000 requests, and ten times as many at once as fit.
soak: $(INSTALLED)
	scripts/offline.sh $(BIN)/pytest -s tests/endurance/test_soak.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy pdmesh gateway services
	scripts/lint-imports.sh
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/released.binpb
	scripts/protos.sh --check

protos: $(INSTALLED)
	scripts/protos.sh

# At a release: from now on, `make lint` refuses a change that would break today's contract.
release-protos: $(INSTALLED)
	$(BIN)/buf build proto --exclude-source-info -o proto/released.binpb

docs: $(INSTALLED)
	$(BIN)/python -m pdmesh.config.reference > docs/settings.md
	$(BIN)/python -m pdmesh.recipes.schema > docs/recipe.schema.json

screenshots: $(INSTALLED)
	@scripts/install-clients.sh
	$(BIN)/python -m tests.model.download
	scripts/offline.sh $(BIN)/python -m scripts.screenshots

# Pins what is in .venv now. Torch's build variant, and what CUDA builds add, are left open.
constraints:
	{ echo "# What \`make install\` installs. Written by \`make constraints\`."; \
	  $(BIN)/pip list --format=freeze --exclude pdmesh --exclude pip --exclude wheel | \
	  sed 's/+.*//' | grep -viE '^(nvidia|cuda|triton)'; } > constraints.txt

clean:
	rm -rf .venv .tools build dist *.egg-info pdmesh/kernels/*.so
