# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BACKEND ?= cpu
PYTEST_ARGS ?=
BENCHMARK_ARGS ?=
PLATFORMS ?=

RUN = $(VENV)/bin/python

.PHONY: demo docs pictures test test-platforms lint benchmarks clean
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-examples
	$(RUN) examples/tracer.py --backend $(BACKEND)

test: $(VENV)/has-test
	$(RUN) -m pytest -q -n auto --maxprocesses 8 --dist worksteal --timeout 600 $(PYTEST_ARGS)

# All of them, or as in PLATFORMS="3.14 aarch64". `python tools/platforms.py --help` lists them and what they need.
test-platforms: $(VENV)/has-test
	$(RUN) tools/platforms.py $(PLATFORMS)

lint: $(VENV)/has-test $(VENV)/has-dev
	$(RUN) -m ruff check .
	$(RUN) -m mypy
	PYTHONPATH=.:backends $(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/has-dev
	$(RUN) -m mkdocs build

pictures: $(VENV)/has-examples $(VENV)/has-torch
	$(RUN) -m docs.site.pictures

benchmarks: $(VENV)/has-benchmarks
	$(RUN) -m benchmarks $(BENCHMARK_ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info tracer.png diffusivity.png

$(RUN):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ka needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The GPU packages install without a driver, and then say why their backend is missing.
$(VENV)/has-%: setup.cfg | $(RUN)
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable '.[cuda,opencl,$*]'
	touch $@
