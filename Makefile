# Each target makes .venv when it is missing. To use an environment of your own instead: make test PYTHON=python
# ARGS goes to the target's command: make test ARGS="-k rope", make demo ARGS="--model ID --text FILE".

VENV := .venv
# An exported PYTHON, which many shells have for other reasons, does not count.
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
RUNTIME := $(VENV)/.runtime
DEVELOPMENT := $(VENV)/.development
PEERS := $(VENV)/.peers
endif

HAS_GPU = nvidia-smi -L 2>/dev/null | grep -q GPU || test -e /dev/kfd
TORCH_WITHOUT_GPU := torch==2.13.0

# `make test-versions` keeps an environment of about 6 GB for each of ENDS in VERSIONS_DIR.
VERSIONS_DIR := .venv-versions
ENDS := lowest newest
NEWEST_PYTHON := 3.14
VERSION_TESTS := tests/test_api.py tests/test_hook.py tests/test_layers.py tests/habits tests/layer \
    tests/core/test_torch_contracts.py tests/core/test_runtime.py tests/core/dispatch tests/ops/test_autograd.py \
    tests/ops/loss/logits tests/ops/attention/pattern/test_models.py tests/ops/linear/test_lora_pattern.py \
    tests/batch/test_batches.py tests/batch/test_dry_run.py \
    tests/graphs/test_bucket_padding.py tests/graphs/test_changes.py \
    "tests/ops/test_compile_ahead.py::test_every_kernel_compiles[sm_90]"

# `make test-recipes` keeps an environment of about 2.5 GB for each of RECIPES in RECIPES_DIR.
RECIPES_DIR := .venv-recipes
RECIPES := llamafactory swift
RECIPES_TORCH := torch==2.13.0

.PHONY: demo test checkstyle sweep test-scans test-compile test-convergence test-integration test-recipes test-versions benchmarks

demo: $(RUNTIME)
	@$(PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available())" || { \
	    echo "No GPU: the kernels run in Triton's interpreter, so the timing means nothing."; \
	    export TRITON_INTERPRET=1; }; \
	$(PYTHON) -m liger_autopatch.cli -k all --compare examples/train.py $(ARGS)

test: $(DEVELOPMENT)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 -m "not slow" $(ARGS)

checkstyle: $(DEVELOPMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

sweep: $(DEVELOPMENT)
	$(PYTHON) -m tests.sweep $(ARGS)

test-scans: $(DEVELOPMENT)
	$(PYTHON) -m pytest -n 2 tests/ops/scan/test_operations.py -m slow $(ARGS)

test-compile: $(DEVELOPMENT)
	$(PYTHON) -m pytest -n 2 tests/ops/test_compile_ahead.py -m "slow or not slow" $(ARGS)

test-convergence: $(DEVELOPMENT)
	$(PYTHON) -m pytest tests/convergence tests/graphs/test_gpu.py -m "slow or not slow" $(ARGS)

test-integration: $(DEVELOPMENT)
	$(PYTHON) -m pytest tests/integrations -m "slow or not slow" $(ARGS)

test-recipes: $(DEVELOPMENT) $(RECIPES:%=$(RECIPES_DIR)/%/.ready)
	RECIPES_DIR=$(RECIPES_DIR) OMP_NUM_THREADS=1 $(PYTHON) -m pytest tests/recipes -m slow $(ARGS)

# One end's failure does not hide the other's.
test-versions:
	@status=0; for end in $(ENDS); do \
	    python3 tests/versions/make_environment.py $$end --folder $(VERSIONS_DIR) --newest-python $(NEWEST_PYTHON) && \
	    OMP_NUM_THREADS=1 $(VERSIONS_DIR)/$$end/bin/python -m pytest $(VERSION_TESTS) $(ARGS) || status=1; \
	done; exit $$status

benchmarks: $(PEERS)
	$(PYTHON) -m benchmarks $(ARGS)

$(VENV)/.runtime: pyproject.toml setup.py liger_autopatch.pth
	python3 -m venv $(VENV)
	$(HAS_GPU) || $(VENV)/bin/python -m pip install "$(TORCH_WITHOUT_GPU)"
	$(VENV)/bin/python -m pip install -e .
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	$(VENV)/bin/python -m pip install -e ".[dev]"
	touch $@

$(VENV)/.peers: $(VENV)/.development
	$(VENV)/bin/python -m pip install liger-kernel
	touch $@

# LLaMA-Factory imports torchaudio, whose compiled libraries need CUDA. It loads without them, and text never uses it.
$(RECIPES_DIR)/llamafactory/.ready: FINISH = $(@D)/bin/python -m pip install --no-deps llamafactory==0.9.5 && \
    rm -r $(@D)/lib/python*/site-packages/torchaudio/lib

$(RECIPES_DIR)/%/.ready: tests/recipes/%.txt pyproject.toml setup.py liger_autopatch.pth
	python3 -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --no-compile "$(RECIPES_TORCH)"
	$(@D)/bin/python -m pip install --no-compile "$(RECIPES_TORCH)" -r $< -e .
	$(FINISH)
	touch $@
