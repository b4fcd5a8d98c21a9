# Every target but gpu-check sets up .venv by itself. PYTHON picks the interpreter that it is made from: 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
READY := .venv/.installed
VIDEO := .venv/video
MEGATRON := .venv/megatron
COOKBOOK := .venv/cookbook
BITSANDBYTES := .venv/bitsandbytes
VLLM := .venv/vllm
CUDA := .venv/cuda
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-options test-docs test-baseline test-oracles test-switching test-resume test-kills test-parallel test-ray test-server lint bench bench-prepare bench-report gpu-check test-cuda-paths test-cuda-paths-full cuda-paths-oldest cuda-paths-newest test-install test-video test-smolvlm test-megatron test-vllm

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) $(BITSANDBYTES)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/$(BITSANDBYTES) $(BIN)/python -m pytest -k "quantized or qlora" \
		$(shell grep -l '"_bitsandbytes"' tests/*/test_*.py)

test-options: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/options/check_effects.py

test-docs: $(READY) $(BITSANDBYTES)/.installed $(MEGATRON)/.installed
	$(PIP) install --quiet --editable ".[ray,server]" "$(TORCH)"
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/$(BITSANDBYTES) $(BIN)/python -m pytest \
		$(filter-out %_megatron.py,$(wildcard tests/docs/check_*.py))
	OMP_NUM_THREADS=1 $(MEGATRON)/bin/python -m pytest tests/docs/check_megatron.py

# Trains every method with the source of the commit BASE and with the working tree's, and compares every bit.
BASE ?= HEAD
test-baseline: $(READY)
	rm -rf build/baseline && mkdir -p build/baseline
	git archive $(BASE) src | tar --extract --directory build/baseline
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/build/baseline/src $(BIN)/python tools/baseline.py record build/baseline
	OMP_NUM_THREADS=1 $(BIN)/python tools/baseline.py compare build/baseline

# Methods that TRL has removed are compared with the last release that had them.
test-oracles: $(READY)
	for release in 1.7.1 1.8.0 1.12.0 1.15.0; do \
		test -d .venv/oracles/$$release || $(PIP) install --quiet --no-deps --target .venv/oracles/$$release trl==$$release; \
	done
	$(BIN)/python -m pytest tests/oracles/check_*.py

test-switching: $(READY) $(BITSANDBYTES)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/$(BITSANDBYTES) $(BIN)/python -m pytest tests/switching/check_*.py

test-resume: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/training/check_resume.py

test-kills: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/training/check_kills.py

# Memory is measured in a process of its own: forked ranks inherit the allocator's settings from any earlier learner.
test-parallel: $(READY) $(BITSANDBYTES)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/$(BITSANDBYTES) $(BIN)/python -m pytest \
		$(filter-out %_memory.py,$(wildcard tests/parallel/check_*.py))
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/parallel/check_sharded_memory.py

test-ray: $(READY)
	$(PIP) install --quiet --editable ".[ray,server]" "$(TORCH)"
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/parallel/ray/check_*.py

test-server: $(READY) $(COOKBOOK)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/server/check_*.py

test-vllm: $(READY) $(VLLM)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/vllm_server/check_*.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports
	$(BIN)/python tools/check_structure.py src/burnish

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-prepare: $(READY)
	$(BIN)/python benchmarks/prepare.py

bench-report: $(READY)
	$(BIN)/python benchmarks/report.py

# This one installs nothing, since a borrowed machine may have no network. STAGE=1 runs one stage.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(STAGE:%=--stage %) $(ARGS)

# The CUDA paths on a stand-in for the card, with the oldest and the newest supported releases side by side.
test-cuda-paths: CUDA_TESTS := not slow
test-cuda-paths test-cuda-paths-full:
	@test "$$(uname -sm)" = "Linux x86_64" || { echo "$@ needs Linux on x86-64." >&2; exit 1; }
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory cuda-paths-oldest cuda-paths-newest CUDA_TESTS="$(CUDA_TESTS)"

# pip compiles no bytecode for these environments, so Python must keep that of the few modules that it imports.
on_stand_in = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(1) tests/cuda_paths/null_cuda.py H100 \
	$(1) -m pytest tests/cuda_paths -m "$(CUDA_TESTS)" -p no:cacheprovider --quiet

cuda-paths-oldest cuda-paths-newest: cuda-paths-%: $(CUDA)/%/.installed
	$(call on_stand_in,$(CUDA)/$*/bin/python)
	TRITON_INTERPRET=1 $(call on_stand_in,$(CUDA)/$*/bin/python)

test-install: $(READY)
	$(BIN)/python tests/cli/check_install.py

test-smolvlm: $(READY)
	$(BIN)/python -m pytest tests/video/check_smolvlm.py

test-video: $(VIDEO)/.installed
	$(VIDEO)/bin/python -m pytest tests/video/check_qwen.py

test-megatron: $(MEGATRON)/.installed
	OMP_NUM_THREADS=1 $(MEGATRON)/bin/python -m pytest tests/megatron/check_*.py

FLOORS := $(shell sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
$(CUDA)/oldest/.installed: RELEASES := $(FLOORS)
$(CUDA)/newest/.installed: RELEASES := torch==2.14.1 $(shell grep -o 'transformers==[0-9.]*' pyproject.toml)
$(CUDA)/oldest/.installed $(CUDA)/newest/.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable . $(RELEASES) bitsandbytes hypothesis pytest
	touch $@

# It is kept apart, since peft and TRL import it wherever they find it, and that import can fetch a kernel from the hub.
$(BITSANDBYTES)/.installed: | $(READY)
	$(PIP) install --quiet --upgrade --target $(BITSANDBYTES) --no-deps bitsandbytes
	touch $@

# The cookbook gets only the dependencies that its training loops import and that .venv lacks.
$(COOKBOOK)/.installed: | $(READY)
	$(PIP) install --quiet --upgrade --target $(COOKBOOK) aiohttp blobfile chz cloudpickle pylatexenc pyrage termcolor tiktoken
	$(PIP) install --quiet --upgrade --target $(COOKBOOK) --no-deps tinker-cookbook==0.8.1
	touch $@

# megatron-core needs Python 3.12, and imports triton, which only the CUDA builds of torch bring along.
$(MEGATRON)/.installed: pyproject.toml
	test -x $(MEGATRON)/bin/pip || micromamba create --yes --quiet --prefix $(CURDIR)/$(MEGATRON) \
		--override-channels --channel conda-forge python=3.12 'pytorch=2.13.0=cpu*' pip
	$(MEGATRON)/bin/python -m pip install --quiet --editable ".[dev,megatron,server]" triton
	touch $@

# Video processors need torchvision, which must be built against the same torch. conda-forge has such a pair for CPUs.
$(VIDEO)/.installed: pyproject.toml
	test -x $(VIDEO)/bin/pip || micromamba create --yes --quiet --prefix $(CURDIR)/$(VIDEO) \
		--override-channels --channel conda-forge python=3.12 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*' pip
	$(VIDEO)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@

# vLLM pins another transformers than ours. Its command looks for a distribution called `vllm`, and this one is not.
$(VLLM)/.installed: tests/vllm_server/requirements.txt | $(READY)
	test -x $(VLLM)/bin/pip || $(PYTHON) -m venv $(VLLM)
	$(call cpu_torch,$(VLLM)/bin/pip)
	$(VLLM)/bin/pip install --quiet --no-deps --requirement $<
	cd $(VLLM)/lib/python*/site-packages && mkdir -p vllm-0.32.0+cpu.dist-info && \
		printf 'Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n' > vllm-0.32.0+cpu.dist-info/METADATA
	touch $@

# From pip's own sources if they offer it, and otherwise from PyTorch's index.
cpu_torch = $(1) install --quiet --no-deps "$(TORCH)+cpu" 2>/dev/null || \
	$(1) install --quiet --no-deps --index-url $(TORCH_CPU_INDEX) "$(TORCH)+cpu"

# PyPI's Linux build of torch brings gigabytes of CUDA libraries, so without an NVIDIA GPU take the CPU build.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	if [ "$$(uname -s)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) install --quiet "$(TORCH)"; \
	else \
		$(call cpu_torch,$(PIP)); \
	fi
	$(PIP) install --quiet --editable ".[dev,server]" "$(TORCH)"
	touch $@
