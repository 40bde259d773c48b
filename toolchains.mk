# The toolchains whose real builds the heavy tests run.
.PHONY: toolchains
toolchains:
	@scripts/need chromium=chromium gh=gh git-lfs=git-lfs go=golang-go java=default-jdk-headless
