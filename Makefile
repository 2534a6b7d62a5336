# make example   classify handwritten digits, on the GPU if there is one
# make models    quantize a language model and an embedding model, which are downloaded
# make test      lint, types, layers and tests (`make lint` and `make pytest` are its halves)
# make bench     time anygemm beside its peers
#
# Each installs what it needs into VENV. With an empty VENV, as in `make example VENV= PYTHON=python3`, nothing is
# downloaded: that interpreter's own packages build anygemm into build/site, and run it from there.
# ARGS goes to pytest or to the benchmark.

PYTHON ?= python3
VENV ?= .venv

.PHONY: example models test lint pytest bench build-offline
.NOTPARALLEL:

ifeq ($(VENV),)
RUN := PYTHONPATH="$(CURDIR)/build/site" $(PYTHON)
installed = build-offline
else
RUN := $(VENV)/bin/python
installed = $(VENV)/.installed-$(1)
endif

WITH_CUDA := $(shell $(PYTHON) -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print("+cuda")' 2>/dev/null)
NATIVE_SOURCES := $(shell find src/anygemm/cpu/native -type f)
COMMA := ,

example: $(call installed,example$(WITH_CUDA))
	$(RUN) examples/digits.py

models: $(call installed,models$(WITH_CUDA))
	$(RUN) examples/language_model.py
	$(RUN) examples/embeddings.py

test: lint pytest

lint: $(call installed,test)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-logo --no-cache

pytest: $(call installed,test)
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

bench: $(call installed,bench$(WITH_CUDA))
	$(RUN) -m anygemm bench $(ARGS)

# The stem names the extras. The install is editable, so only the native module can go out of date.
$(VENV)/.installed-%: pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable ".[$(subst +,$(COMMA),$*)]"
	touch $@

ifneq ($(VENV),)
$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
endif

build-offline:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/site \
		--config-settings build-dir=build/offline .
