VERSIONED := python$(shell cat .python-version)
PYTHON ?= $(VERSIONED)
BIN := .venv/bin
# Much of the time goes to starting processes, which uses one core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALLED := .venv/.installed
# Debian's names. The libraries are for moderngl and Open3D.
SLOW_TEST_PACKAGES := chromium iproute2 strace postgresql libegl1 libgl1 libgl1-mesa-dri libidn2-0 libudev1 libusb-1.0-0

.PHONY: demo test test-slow proof servers lint install constraints

demo: $(INSTALLED)
	$(BIN)/shapenas run --preset smoke --seeds 0,1,2 --out runs/demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

# Needs root, for network namespaces and to install what the tests call.
test-slow: servers $(INSTALLED)
	$(PYTEST) -m slow

proof: servers $(INSTALLED)
	$(BIN)/python -m tests.cluster.proof

# Debian has no small S3 server, so that comes from conda-forge.
servers: | $(BIN)/$(VERSIONED)
	! command -v dpkg || dpkg --status $(SLOW_TEST_PACKAGES) > /dev/null 2>&1 \
		|| (apt-get update && apt-get install -y $(SLOW_TEST_PACKAGES))
	test -x .venv/servers/bin/weed || micromamba create --quiet --yes --prefix $(CURDIR)/.venv/servers -c conda-forge seaweedfs

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

# This replaces an environment of another Python.
$(BIN)/$(VERSIONED):
	@command -v $(PYTHON) > /dev/null || { echo "$(PYTHON) is needed: install it, or name it with PYTHON=…"; exit 1; }
	$(PYTHON) -m venv --clear .venv

# uv takes a quarter of pip's time.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/$(VERSIONED)
	@echo "Installing into .venv: several GB, most of it torch"
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q platform trainables search_spaces
	touch $@

# Open3D gets a ceiling, not a pin: its newest wheels need a newer glibc than torch's do.
constraints:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable --exclude uv | sed 's/+.*//; /^open3d/s/==/<=/' | grep -Eiv '^(nvidia|cuda|triton)'; } > constraints.new
	mv constraints.new constraints.txt
