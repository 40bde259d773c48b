# The bundle is for the system's newest Python, since every user must be able to run it. PYTHON names another.
.PHONY: dist install uninstall

SYSTEM_PYTHON = PATH=/usr/local/bin:/usr/bin:/bin PYENV_ROOT=/nonexistent scripts/newest-python
DIST := dist

dist:
	@[ -n "$(PYTHON)$$($(SYSTEM_PYTHON))" ] || scripts/need python3 python3-venv
	@python=$(or $(PYTHON),$$($(SYSTEM_PYTHON))); \
	[ -n "$$python" ] || { echo "sandboxd needs Python 3.11 or newer; name one with PYTHON=..."; exit 1; }; \
	echo "Bundling for $$python: sandboxd and the packages in requirements/base.txt"; \
	$$python -I installer/bundle.py $(DIST)

# Built in a scratch directory, so that root leaves no file in the checkout.
install:
	@[ "$$(id -u)" = 0 ] || { echo "Installing needs root: sudo make install"; exit 1; }
	@scripts/need libseccomp2 ca-certificates
	@set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(MAKE) --no-print-directory dist DIST="$$scratch"; \
	tar -xf "$$scratch"/*.tar.gz -C "$$scratch" --strip-components=1; \
	sh "$$scratch/install"

# PURGE=1 removes the configuration, the records and the group too.
uninstall:
	@python3 -I installer/setup.py uninstall $(if $(filter 1,$(PURGE)),--purge)

# What the tests install, in the lab and in the VM.
BUNDLED := $(shell find firewall proxy sandboxd installer systemd -name __pycache__ -prune -o -type f -print)
.tools/bundle/done: $(BUNDLED) pyproject.toml .tools/bundle-wheels/done
	@rm -rf $(@D)
	@PIP_NO_INDEX=1 PIP_FIND_LINKS=.tools/bundle-wheels $(MAKE) --no-print-directory dist DIST=$(@D) PYTHON=/usr/bin/python3
	@touch $@

.tools/bundle-wheels/done: requirements/base.txt | .venv/base.done
	@scripts/need python3 python3-venv
	@echo "Downloading into $(@D): the packages in $<, for the system's Python"
	@$(PIP) --python /usr/bin/python3 download --dest $(@D) -r $< hatchling
	@touch $@

.tools/actions/done:
	@command -v micromamba >/dev/null || { echo "The tests of action.yml need micromamba, to install act"; exit 1; }
	@echo "Installing into $(@D): act, actionlint and shellcheck, from conda-forge"
	@micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge act actionlint shellcheck
	@touch $@
