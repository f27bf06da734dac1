PYTHON ?= python3
RANKS ?= 2
BIN := .venv/bin
FLOORS := .venv-floors
LEGACY := .venv-legacy
# Python compiles a module when it is first used, which spares pip minutes of compiling them all.
INSTALL := -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo quick test lint floors legacy

setup: .venv/horovod .venv/library

demo: setup
	$(BIN)/horovodrun -np $(RANKS) --start-timeout 300 $(BIN)/python examples/train_torch.py $(ARGS)

quick: .venv/library lint
	$(PYTEST) --ignore tests/launches -m "not slow" $(ARGS)

test: setup floors legacy lint
	$(PYTEST) $(ARGS)

lint: .venv/packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

floors: $(FLOORS)/packages

ifneq ($(shell command -v micromamba),)
legacy: $(LEGACY)/packages
else
legacy:
	@echo "micromamba is not installed, so the legacy stack is not tested."
endif

# tf-keras would pull the full tensorflow over tensorflow-cpu.
.venv/packages: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "This needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -r requirements-dev.txt
	$(BIN)/python $(INSTALL) --no-deps 'tf-keras==2.22.*'
	touch $@

.venv/library: .venv/packages pyproject.toml setup.py $(wildcard c_src/*.*)
	$(BIN)/python -m pip install -e .
	touch $@

.venv/horovod: .venv/packages | .venv/library
	$(BIN)/hvd-compress install-horovod
	touch $@

$(FLOORS)/packages: requirements-floors.txt | .venv/packages
	$(BIN)/python -m venv $(FLOORS)
	$(FLOORS)/bin/python $(INSTALL) -r requirements-floors.txt
	touch $@

# These are the floors of pyproject.toml for all but Accelerate and Hugging Face's Trainer.
$(LEGACY)/packages:
	rm -rf $(LEGACY)
	micromamba create -q -y -p $(CURDIR)/$(LEGACY) -c conda-forge python=3.9 horovod=0.28.1 \
	  'pytorch=2.1.*=cpu*' 'tensorflow=2.15.*=cpu*' numpy=1.23 cffi=1.15 scikit-learn pytest \
	  setuptools pip
	$(LEGACY)/bin/python $(INSTALL) lightning==2.4.0
	touch $@
