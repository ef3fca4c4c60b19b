# The scripts put what they install under .tools, ahead of the system's programs.
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin

.PHONY: build demo test test-versions lint bench bench-recovery

build:
	scripts/need compiler
	cargo build --release --locked

demo: build
	scripts/need redis
	target/release/rolecall demo $(ARGS)

test:
	scripts/need compiler redis fake-dns
	cargo test --workspace --locked

test-versions:
	scripts/need compiler fake-dns
	scripts/test-versions

lint:
	scripts/need compiler shellcheck
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --test versions --locked -- -D warnings
	shellcheck .ci/run scripts/*

bench: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- speed $(ARGS)

bench-recovery: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- recovery $(ARGS)
