# An environment of its own, since schemathesis would load itself into every run of pytest.
FUZZ_DIR ?= .fuzz
FUZZ_PYTHON := $(FUZZ_DIR)/venv/bin/python
.PHONY: fuzz

$(FUZZ_DIR)/venv/done: requirements/fuzz.txt | .venv/base.done
	@echo "Installing into $(@D): sandboxd and the packages in $<"
	@$(BIN)/python -m venv $(@D)
	@$(FUZZ_PYTHON) -m pip --disable-pip-version-check --quiet install -r $<
	@$(FUZZ_PYTHON) -m pip --disable-pip-version-check --quiet install --no-deps --editable .
	@touch $@

fuzz: $(FUZZ_DIR)/venv/done
	@scripts/need mount=mount ip=iproute2 setpriv=util-linux
	@nice $(FUZZ_PYTHON) -B -m lab -m fuzz $(FUZZ_DIR) $(ARGS)
