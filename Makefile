PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of interpreters, each of which would compile jaxplace again.
unexport PYTHONDONTWRITEBYTECODE

# A file of versions to hold JAX and Flax to. CI sets it to .ci/constraints.txt.
CONSTRAINTS ?=
# The path of uv, to install with it in place of pip. CI does, as it has several environments to fill.
UV ?=

# Each takes the folder of a virtual environment.
create = $(if $(UV),$(UV) venv --quiet --clear --seed --python $(PYTHON),$(PYTHON) -m venv) $(1)
install = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/python -m pip install) --quiet \
	$(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
PYTEST := python -m pytest -n 2 --dist worksteal

.PHONY: demo test versions integration compilers tutorial outside coverage lint bench accuracy gpu docs

demo: $(VENV)/.demo $(if $(filter Linux,$(shell uname)),$(VENV)/.cuda)
	$(BIN)/jaxplace fit --as h100x8 examples/decoder.py --size 8b --batch 64
	$(BIN)/jaxplace run --simulate --output build/demo/plain examples/train_plain.py
	$(BIN)/jaxplace run --simulate --strict --output build/demo/placed examples/train_placed.py

# XLA's GPU compiler goes in a folder that plain JAX does not look in. It may lag behind JAX, which must match it.
$(VENV)/.cuda: | $(VENV)/.demo
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/jaxplace-cuda jax-cuda13-plugin nvidia-cuda-nvcc
	$(BIN)/python -m pip install --quiet \
		"$$($(BIN)/python -m pip freeze --path $(VENV)/jaxplace-cuda | sed -n 's/^jax-cuda13-plugin==/jax==/p')"
	@touch $@

test: $(VENV)/.test
	$(BIN)/$(PYTEST) $(ARGS)

# The part of `test` that another release of JAX or Python could break. It leaves out these files, which are
# about jaxplace's own formats, reports and commands, or reach JAX only by ways that the others test.
ANY_VERSION := bad_input diff import page pipeline plugin reports rules sizes trace
versions: $(VENV)/.test
	$(BIN)/$(PYTEST) $(ANY_VERSION:%=--ignore=tests/test_%.py) $(ARGS)

integration: $(VENV)/.test $(VENV)/.integration
	$(BIN)/$(PYTEST) -m integration $(ARGS)

# XLA's GPU and TPU compilers take 1.5 GB, and libtpu's presence changes what plain JAX does, so they get a
# virtual environment of their own.
compilers: $(VENV)-compilers/.ready
	$(VENV)-compilers/bin/$(PYTEST) -m compilers --verbose -rs $(ARGS)

tutorial: $(VENV)-compilers/.ready
	$(VENV)-compilers/bin/python -m pytest -m tutorial tests/test_docs.py $(ARGS)

$(VENV)-compilers/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D)) --editable ".[test,fit-cuda]"
	$(call install,$(@D)) --editable ".[fit-cuda,fit-tpu]" \
		|| echo "WARNING: libtpu could not be installed, so the tests of the TPU compiler will be SKIPPED." >&2
	@touch $@

outside: $(VENV)-outside/.ready
	$(VENV)-outside/bin/$(PYTEST) -m outside --verbose -rs tests/fit/outside $(ARGS)

$(VENV)-outside/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D)) --editable ".[outside]"
	@touch $@

# A dry run may write only under /dev, so that is where its coverage has to go.
coverage: export COVERAGE_FILE := /dev/shm/jaxplace-coverage/data
coverage: $(VENV)/.test $(VENV)/.integration
	rm -rf $(dir $(COVERAGE_FILE)) && mkdir $(dir $(COVERAGE_FILE))
	$(BIN)/coverage run -m pytest -n 2 --dist worksteal -m "not compilers and not outside and not tutorial" --timeout 900 $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python benchmarks/all.py $(ARGS)

# A plan depends on the release of XLA, so this has a virtual environment with the JAX that was measured.
accuracy: $(VENV)-accuracy/.ready
	$(VENV)-accuracy/bin/python tests/hardware/accuracy.py $(ARGS)

$(VENV)-accuracy/.ready: override CONSTRAINTS :=
$(VENV)-accuracy/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D)) --editable ".[accuracy]"
	@touch $@

# Installs nothing: it needs only a $(PYTHON) that has JAX's build for the GPU.
gpu:
	$(PYTHON) tests/hardware/record.py $(ARGS)

# The pages link to files all over the repository, so the site is built from a copy that has its layout.
docs: $(VENV)/.docs
	$(BIN)/python docs/generate.py
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md benchmarks docs examples build/manual
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/python:
	$(call create,$(VENV))

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(call install,$(VENV)) --editable ".[$*]"
	@touch $@
