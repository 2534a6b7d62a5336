# make example   classify handwritten digits, on the GPU if there is one
# make models    quantize a language model and an embedding model, which are downloaded
# make test      lint, types, layers and tests (`make lint`, `make pytest` and `make cuda12` are its parts)
# make cuda12    compile every route with the `cuda12` extra's packages, which go into a folder of their own
# make bench     time anygemm beside its peers
# make sanitize  run the CPU tests on a native module built with AddressSanitizer and UBSan (GCC, Linux)
# make sanitize-gpu  run every kind of GPU kernel under compute-sanitizer, which must be on the PATH
# make soak      check 10,000 random products against the reference; ARGS="--device cuda" for the GPU
# make installs  install the last commit from a wheel and from a git URL, and run each copy outside the checkout
#
# Each installs what it needs into VENV. With an empty VENV, as in `make example VENV= PYTHON=python3`, nothing is
# downloaded: that interpreter's own packages build anygemm into build/site, and run it from there.
# ARGS goes to pytest, the benchmark or the soak.

PYTHON ?= python3
VENV ?= .venv

# Many tests start an interpreter, and each would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example models test lint pytest cuda12 bench sanitize sanitize-gpu soak installs build-offline
.NOTPARALLEL:

ifeq ($(VENV),)
RUN := PYTHONPATH="$(CURDIR)/build/site" $(PYTHON)
installed = build-offline
else
RUN := $(VENV)/bin/python
installed = $(VENV)/.installed-$(1)
endif

WITH_CUDA := $(shell $(PYTHON) -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print("+cuda")' 2>/dev/null)
NATIVE_SOURCES := $(shell find src/anygemm/cpu/native src/anygemm/native/launcher -type f)
TEST := test$(if $(WITH_CUDA),+test-gpu)
COMMA := ,

example: $(call installed,example$(WITH_CUDA))
	$(RUN) examples/digits.py

models: $(call installed,models$(WITH_CUDA))
	$(RUN) examples/language_model.py
	$(RUN) examples/embeddings.py

test: lint pytest cuda12

lint: $(call installed,$(TEST))
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-logo --no-cache

pytest: $(call installed,$(TEST))
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

CUDA12 := $(CURDIR)/build/cuda12
cuda12: $(call installed,$(TEST)) $(CUDA12)/.installed
	PYTHONPATH="$(CUDA12)" EXPECTED_NVRTC=12.8 \
		$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m "not gpu" tests/cuda/test_cuda_compiles.py \
		tests/cuda/test_parameters.py tests/cuda/test_search_selection.py tests/test_ops_kernels.py tests/test_quantize_kernels.py

$(CUDA12)/.installed: | $(call installed,$(TEST))
	$(RUN) -m pip install --quiet --no-deps --upgrade --target "$(CUDA12)" "cuda-bindings==12.9.*" "nvidia-cuda-nvrtc-cu12==12.8.*"
	touch $@

bench: $(call installed,bench$(WITH_CUDA))
	$(RUN) -m anygemm bench $(ARGS)

# The copy of the package in build/sanitize is imported without site, or the editable install would win.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(call installed,$(TEST))
	CXXFLAGS="$(SANITIZERS) -g1" $(RUN) -m pip install --quiet --no-deps --upgrade --target build/sanitize .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$(CURDIR)/build/sanitize:$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')" \
		$(RUN) -S -m pytest --capture=sys -m "not gpu" --ignore tests/cpu/test_cpu_neon.py tests/cpu tests/test_properties.py \
		tests/test_scaled_products.py tests/test_search_exact.py tests/test_search_floats.py tests/test_index_changes.py \
		tests/cuda/test_launcher.py tests/test_api.py $(ARGS)

sanitize-gpu: $(call installed,$(TEST))
	$(RUN) tests/sanitize_gpu.py

soak: $(call installed,$(TEST))
	$(RUN) tests/soak.py $(ARGS)

installs:
	PYTHON="$(PYTHON)" tests/installs/run

# The stem names the extras. The install is editable, so only the native module can go out of date.
# Little of what is installed is ever imported, so compiling all of it to bytecode would waste a minute.
$(VENV)/.installed-%: pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --no-compile --editable ".[$(subst +,$(COMMA),$*)]"
	touch $@

ifneq ($(VENV),)
$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
endif

build-offline:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/site \
		--config-settings build-dir=build/offline .
