# `make` builds .venv/bin/sandboxd. Every target says what it will install, then installs it.
.PHONY: all demo test test-all test-vm test-tools lint bench pins clean
.DELETE_ON_ERROR:

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check $(if $(MAKE_TERMOUT),,--quiet)
# The lab: namespaces of its own, with no route out. It asks for sudo if it must.
LAB := $(BIN)/python -B -m lab

all: .venv/base.done
	@echo "Built $(BIN)/sandboxd. Next: make demo, or sudo make install"

include install.mk
include vm.mk
include toolchains.mk
include monitoring.mk
include soak.mk
include fuzz.mk

.venv/pyvenv.cfg:
	@[ -n "$(PYTHON)$$(scripts/newest-python)" ] || scripts/need python3 python3-venv
	@python=$(or $(PYTHON),$$(scripts/newest-python)); \
	[ -n "$$python" ] || { echo "sandboxd needs Python 3.11 or newer; name one with PYTHON=..."; exit 1; }; \
	echo "Making .venv with $$python"; $$python -m venv .venv

.venv/base.done: .venv/pyvenv.cfg pyproject.toml requirements/base.txt
	@scripts/need libseccomp2 ca-certificates
	@echo "Installing into .venv: sandboxd and the packages in requirements/base.txt"
	@$(PIP) install -r requirements/base.txt
	@$(PIP) install --no-deps --editable .
	@$(BIN)/python -m compileall -q firewall proxy sandboxd
	@touch $@

.venv/%.done: requirements/%.txt .venv/base.done
	@echo "Installing into .venv: the packages in $<"
	@$(PIP) install -r $<
	@touch $@

# Or two pips could write to .venv at once.
.venv/all.done: .venv/test.done

.tools/%/done: lab/tools/%/package.json
	@scripts/need npm=npm
	@echo "Installing into $(@D): the npm packages in $<"
	@mkdir -p $(@D) && cp $< $(@D) && cd $(@D) && npm install --silent --no-package-lock --no-fund --no-audit
	@touch $@

.tools/wheels/done: .venv/base.done
	@echo "Downloading into $(@D): what the installation tests install, since the lab has no route out"
	@$(PIP) download --dest $(@D) -r requirements/base.txt hatchling
	@touch $@

demo: .venv/lab.done
	@scripts/need mount=mount ip=iproute2 curl=curl git=git python3
	@$(LAB) -m lab.demo

test: .venv/test.done
	@scripts/need mount=mount ip=iproute2 curl=curl git=git python3 setpriv=util-linux
	@$(LAB) $(if $(ARGS),,--split) -m pytest -m "not heavy" $(ARGS)

lint: .venv/all.done
	@$(BIN)/python -c 'import sys; sys.version_info < (3, 12) and sys.exit("mypy and the heavy tests need mitmproxy, and so Python 3.12 or newer: make clean, then name one with PYTHON=...")'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy installer/setup.py installer/bundle.py
	$(BIN)/lint-imports

test-tools: .venv/all.done toolchains monitoring .tools/agents/done .tools/github/done .tools/mcp/done .tools/wheels/done .tools/bundle/done .tools/actions/done
	@scripts/need mount=mount ip=iproute2 curl=curl git=git python3 setpriv=util-linux squid=squid dockerd=docker.io pg_ctlcluster=postgresql chromium=chromium jq=jq zsh=zsh fish=fish sudo=sudo

# What `make test` and `make test-vm` leave out.
test-all: lint test-tools
	@$(LAB) $(if $(ARGS),,--split) -m pytest -m heavy --ignore tests/test_vm.py $(ARGS)

bench: .venv/test.done .tools/peers/done .tools/mcp/done .tools/github/done
	@scripts/need mount=mount ip=iproute2 cc=gcc libc6-dev bwrap=bubblewrap socat=socat rg=ripgrep squid=squid nginx=nginx-light dockerd=docker.io go=golang-go jq=jq
	@$(LAB) -m bench $(ARGS)

# After a change to the dependencies in pyproject.toml. Needs uv.
PIN := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
pins:
	$(PIN) -o requirements/base.txt
	for group in lab test all fuzz; do $(PIN) --group $$group -c requirements/base.txt -o requirements/$$group.txt; done

clean:
	rm -rf .venv .tools .fuzz
