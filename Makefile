PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-drivers lint wheel elsewhere on-arm on-windows on-oldest

demo: .venv/installed
	$(BIN)/abut demo

test: .venv/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow and not drivers"

test-drivers: .venv/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow and drivers"

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel, and runs its demo in an environment of its own, away from the checkout.
wheel: .venv/installed
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	away=$$(mktemp -d) && trap 'rm -rf "$$away"' EXIT && $(PYTHON) -m venv "$$away" && \
	"$$away/bin/pip" install --quiet dist/abut-*-py3-none-any.whl && \
	cd "$$away" && ABUT_CACHE_DIR=cache bin/abut demo

# A short set of tests on other systems, and at the lowest versions. It needs micromamba.
elsewhere: on-arm on-windows on-oldest

on-oldest: MORE := tests/devices/test_nvrtc.py tests/fronts/test_commands.py tests/fronts/test_run.py
on-arm on-windows on-oldest: .venv/installed
	$(BIN)/python tools/elsewhere.py $(@:on-%=%) -m pytest -q -p no:cacheprovider tests/test_platform.py $(MORE)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
