# What the tests of metrics and traces run.
.PHONY: monitoring
monitoring:
	@scripts/need prometheus=prometheus promtool=prometheus
