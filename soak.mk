# Not in CI, since it takes 20 minutes. ARGS="--minutes 2 --seed 7" changes that.
.PHONY: soak

soak: .venv/lab.done
	@scripts/need mount=mount ip=iproute2 curl=curl python3
	@nice $(LAB) -m lab.soak $(ARGS)
