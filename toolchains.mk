# The toolchains whose real builds the heavy tests run.
.PHONY: toolchains
toolchains:
	@scripts/need chromium=chromium gh=gh git-lfs=git-lfs go=golang-go javac=default-jdk-headless \
		cc=gcc libc6-dev make=make npm=npm yarnpkg python3-venv sudo=sudo \
		ssh=openssh-client sshd=openssh-server postgresql ca-certificates-java \
		e2fsprogs maven libmaven-compiler-plugin-java libmaven-resources-plugin-java libsurefire-java junit4
	@# Debian 12 and Ubuntu 24.04 lack a package for one or both: there, install them by their own instructions.
	@scripts/need pyenv=pyenv rustup=rustup
	@# The lab's PATH has no home on it, so it finds these by their links.
	@mkdir -p .tools/toolchains
	@ln -sfn "$$(dirname "$$(dirname "$$(readlink -f "$$(command -v pyenv)")")")" .tools/toolchains/pyenv
	@ln -sfn "$$(command -v rustup)" .tools/toolchains/rustup
	@rust=$$(rustc --print sysroot) && ln -sfn "$$rust" .tools/toolchains/rust
