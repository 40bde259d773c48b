# The machine that tests/test_vm.py boots: Debian 12 with systemd, cgroup v2, Linux 6.1 and Python 3.11.
.tools/vm/done: lab/vm.py requirements/test.txt | .venv/base.done
	@$(BIN)/python -B -m lab.vm check
	@scripts/need mmdebstrap=mmdebstrap mke2fs=e2fsprogs qemu-system-x86_64=qemu-system-x86
	@echo "Installing into $(@D): a Debian 12 disk image (1 GB) with the packages in requirements/test.txt"
	@$(BIN)/python -B -m lab.vm build
	@touch $@

test-vm: .venv/test.done .tools/vm/done .tools/bundle/done
	@scripts/need mount=mount ip=iproute2 git=git qemu-system-x86_64=qemu-system-x86
	@$(LAB) -m pytest tests/test_vm.py $(ARGS)
