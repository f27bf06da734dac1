PYTHON ?= python3
RANKS ?= 2
BIN := .venv/bin
LEGACY := .venv-legacy
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test lint legacy

setup: .venv/horovod .venv/library

demo: setup
	$(BIN)/horovodrun -np $(RANKS) --start-timeout 300 $(BIN)/python examples/train_torch.py $(ARGS)

test: setup legacy lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

legacy:
	@if [ -e $(LEGACY)/bin/horovodrun ]; then :; \
	elif command -v micromamba >/dev/null; then \
	  echo "Making the legacy stack in $(LEGACY)"; \
	  micromamba create -q -y -p $(CURDIR)/$(LEGACY) -c conda-forge python=3.9 horovod=0.28.1 \
	    'pytorch=2.1.*=cpu*' 'tensorflow=2.15.*=cpu*' cffi pytest setuptools; \
	else echo "micromamba is not installed, so the legacy stack is not tested."; fi

# tf-keras would pull the full tensorflow over tensorflow-cpu.
.venv/packages: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	$(BIN)/python -m pip install --no-deps 'tf-keras==2.22.*'
	touch $@

.venv/library: .venv/packages pyproject.toml setup.py $(wildcard c_src/*.*)
	$(BIN)/python -m pip install -e .
	touch $@

.venv/horovod: .venv/packages | .venv/library
	$(BIN)/hvd-compress install-horovod
	touch $@
