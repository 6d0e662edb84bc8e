PYTHON ?= python3
VENV ?= .venv
REPORT ?= gpu_check.json
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
# Test-only copies of libraries, in folders that Python does not search by itself.
SIDE := $(abspath $(VENV))/side
OLD_TRANSFORMERS := $(SIDE)/transformers-5.17
# mypy and the import linter need the source laid out as it is installed, with patches/ inside the package.
TYPED := $(abspath $(VENV))/typed
# What rests on transformers' internals: masks, caches, the patch's hooks, Trainer's loop and files.
OLD_TRANSFORMERS_TESTS := $(addprefix tests/, \
	integration/test_entry.py integration/test_flag.py integration/test_generation.py \
	integration/test_masks.py patches/test_patch_safety.py training/test_resume.py \
	checks release/test_stored_runs.py tools/test_sweep.py)

.PHONY: demo test test-old-transformers lint benchmarks gpu-check modelled real-kernels sweep two-hosts

demo: $(VENV)/installed
	$(BIN)/hf-attn train quickstart --overwrite

# Each of the first two takes one core. tests/conftest.py has the slow files start first.
test: $(SIDE)/installed
	$(MAKE) --jobs 2 --output-sync lint test-old-transformers
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-old-transformers: $(SIDE)/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(OLD_TRANSFORMERS) \
		$(BIN)/pytest -q --disable-plugin-autoload $(OLD_TRANSFORMERS_TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED) && cp -rp hf_attn hf_attn_help.py examples tools $(TYPED) && cp -rp patches recipes $(TYPED)/hf_attn
	cd $(TYPED) && $(abspath $(BIN))/lint-imports --no-logo $(CURDIR)/pyproject.toml --no-cache
	cd $(TYPED) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache hf_attn hf_attn_help.py examples tools

sweep: $(VENV)/installed
	HF_HUB_OFFLINE=1 $(BIN)/python -m tools.sweep

# All figures of docs/benchmarks.md, and the README's chart. DATA holds the data sets that it names.
# A line that fails does not stop the others.
BENCH := $(BIN)/hf-attn bench
benchmarks: $(VENV)/installed
	-$(BENCH) training episodes experts images --data $(DATA)/self_instruct.jsonl --samples 8 \
		--plot docs/lead.svg --json > benchmarks.json
	-$(BENCH) dpo --data $(DATA)/gsm8k_pairs.jsonl --samples 4 --batch_size 4 --rounds 2 --no_memory
	-$(BENCH) attention grids planner top_k --rounds 2 --no_memory
	-$(BENCH) loss long --scale 0.5 --rounds 2
	-$(BENCH) loading --scale 0.1 --rounds 2

modelled: $(VENV)/installed
	$(BIN)/python -m tests.pretend_gpu tools.modelled

real-kernels: $(SIDE)/installed
	$(BIN)/python -m tests.pretend_gpu.real_kernels

two-hosts: $(VENV)/installed
	$(BIN)/python -m tools.two_hosts

# Uses the Python at hand and installs nothing, so that it also runs on a machine without network.
gpu-check:
	$(PYTHON) -m tools.gpu_check --report $(REPORT)

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -c constraints.txt torch
	$(PIP) -c constraints.txt -e ".[dev]"
	touch $@

# The kernel libraries' Python layers, without their CUDA kernels, and the oldest transformers.
$(SIDE)/installed: $(VENV)/installed Makefile
	rm -rf $(SIDE)
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(PIP) --no-deps --no-build-isolation --no-cache-dir --target $(SIDE)/kernels flash-attn==2.8.3.post2
	$(PIP) --no-deps --target $(SIDE)/kernels xformers==0.0.35
	$(PIP) --no-deps --target $(SIDE)/flash-attn-4 flash-attn-4==4.0.0b43
	$(PIP) --no-deps --target $(SIDE)/qlora bitsandbytes==0.50.2
	$(PIP) --no-deps --target $(SIDE)/liger liger-kernel==0.8.7
	$(PIP) --no-deps --target $(SIDE)/triton triton==3.7.1
	NATTEN_CUDA_ARCH= $(PIP) --no-deps --no-build-isolation --no-cache-dir --target $(SIDE)/natten natten==0.21.7
	$(PIP) --target $(OLD_TRANSFORMERS) "transformers==5.17.*" "$$(grep ^numpy constraints.txt)"
	touch $@
