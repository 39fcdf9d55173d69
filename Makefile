PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
FBGEMM_VERSION ?= 1.8.0
TORCHREC ?= 1.8.0
# FBGEMM's CUDA build does not import without an NVIDIA driver.
FBGEMM ?= $(shell nvidia-smi >/dev/null 2>&1 && echo fbgemm-gpu || echo fbgemm-gpu-cpu)

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --no-compile
READY := $(VENV)/.ready
FRAMEWORKS := $(VENV)/frameworks
PROGRAMS := $(VENV)/programs
GPU_VENV ?= .venv-gpu
GPU_PYTHON := $(abspath $(GPU_VENV))/bin/python
# Python keeps the bytecode of what the tests import. pip would compile all of torch.
ON_FAKE_GPUS := env -u PYTHONDONTWRITEBYTECODE tests/fake_gpu/run "$(GPU_PYTHON)" "$(GPU_PYTHON)"
SITE := "import site; print(site.getsitepackages()[0])"
# This does nothing while the C is unchanged. With no compiler, the tests of the C are skipped.
BUILD_CORE := distlog/recording/hot/build.py || echo "the hot core runs in Python"
export PATH := $(BIN):$(PATH)

.PHONY: demo quick test gpu real-gpu lint bench compat programs env gpu-env frameworks compiled sanitized

demo: $(READY)
	"$(BIN)/python" examples/demo.py

quick: compiled
	"$(BIN)/pytest" -n 2 --logic -m "not slow" tests

test: lint frameworks compiled
	"$(BIN)/pytest" -n 2

sanitized: compiled
	tests/sanitized.sh "$(BIN)/python"

# These tests mostly wait, so more run at once than there are cores. Those of hangs and of the
# ledger do little but wait for a timeout, while others measure steps and need a CPU in time.
gpu: gpu-env
	"$(GPU_PYTHON)" $(BUILD_CORE)
	$(ON_FAKE_GPUS) -m pytest -n 3 tests/gpu --ignore tests/gpu/test_hangs.py
	$(ON_FAKE_GPUS) -m pytest -n 6 tests/gpu/test_hangs.py tests/integrations/torch/ledger

real-gpu: gpu-env
	"$(GPU_PYTHON)" $(BUILD_CORE)
	"$(GPU_PYTHON)" -m pytest tests/real_gpu

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: compiled gpu-env
	$(PIP) --compile --no-warn-conflicts -e ".[bench]"
	"$(BIN)/python" -m benchmarks

compat:
	tests/compat.sh

programs: $(PROGRAMS)/.ready compiled
	"$(PROGRAMS)/bin/python" -m pytest tests/programs

env: $(READY)

gpu-env: $(GPU_VENV)/.ready

frameworks: $(FRAMEWORKS)/.ready

# Where PYTHONDONTWRITEBYTECODE is set, each of a test's processes would compile distlog anew.
compiled: $(READY)
	"$(BIN)/python" $(BUILD_CORE)
	"$(BIN)/python" -m compileall -q distlog

# An editable install copies components/ and distlog.pth, so a change to them installs again.
$(READY): pyproject.toml distlog.pth $(wildcard components/*.py) | $(VENV)/pyvenv.cfg
	$(PIP) torch==$(TORCH) $(FBGEMM)==$(FBGEMM_VERSION) numpy tensordict torchmetrics==1.0.3 \
		tqdm pyre-extensions
	@# torchrec asks for the CUDA build of FBGEMM, whose files would overwrite the CPU build's.
	$(PIP) --no-deps torchrec==$(TORCHREC)
	$(PIP) --no-warn-conflicts -e ".[torchx,dev]"
	@# pip would compile on one core. A few of the files are for a later Python.
	"$(BIN)/python" -m compileall -qq -j 0 -x /tests/ "$$("$(BIN)/python" -c $(SITE))" || true
	touch "$@"

# An environment keeps the Python that it was made with.
$(VENV)/pyvenv.cfg $(GPU_VENV)/pyvenv.cfg:
	$(PYTHON) -m venv "$(@D)"

# Frameworks and programs each get an environment on top of the main one, since DuckDB and TorchRec
# import what they bring along.
define environment_on_top
"$(BIN)/python" -m venv --without-pip "$(@D)"
echo "import site; site.addsitedir('$$("$(BIN)/python" -c $(SITE))')" \
	>"$$("$(@D)/bin/python" -c $(SITE))/below.pth"
endef

# The older torchmetrics imports all of transformers, and Ray takes opentelemetry-proto for the API.
$(FRAMEWORKS)/.ready: | $(READY)
	$(environment_on_top)
	"$(FRAMEWORKS)/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts \
		torch==$(TORCH) lightning==2.6.6 transformers==5.27.1 accelerate==1.16.0 "ray[train]==2.61.0" \
		torchmetrics==1.9.0 wandb==0.32.0 opentelemetry-api
	touch "$@"

$(PROGRAMS)/.ready: | $(READY)
	$(environment_on_top)
	"$(PROGRAMS)/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts \
		torch==$(TORCH) torchtitan==0.2.2 deepspeed==0.20.4 datasets==5.2.0 tokenizers==0.22.2
	touch "$@"

# The last step builds the fake GPUs' libraries, and compiles most of what the tests import.
$(GPU_VENV)/.ready: pyproject.toml distlog.pth | $(GPU_VENV)/pyvenv.cfg
	"$(GPU_PYTHON)" -m pip install --quiet --no-compile torch==2.14.1 fbgemm-gpu==1.9.0 \
		torchrec==1.9.2 nvidia-ml-py hypothesis pytest pytest-timeout pytest-xdist -e .
	$(ON_FAKE_GPUS) -W ignore -c "import distlog.testing, torchrec.distributed"
	touch "$@"
