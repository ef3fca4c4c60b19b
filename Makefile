# The scripts put what they install under .tools, ahead of the system's programs.
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin
# The loopback tests spend most of their time waiting for Sentinel.
export RUST_TEST_THREADS ?= 3

# What these test does not depend on the server, so `make test` is enough.
ANY_SERVER = admin:: commands:: convert:: demo:: exhaustion:: limits:: render:: restart:: tls::each_mistake tls::clients_that logins::strangers
# Each test waits for its turn in the lab, so all start at once.
CLUSTER_TESTS = scripts/in-lab cargo test --workspace --locked --offline --test cluster -- --test-threads 64

.PHONY: build demo compile-tests compile-cluster-tests test test-all gate-versions gate-cluster test-upgrade test-planted test-model fuzz test-packages test-versions test-clients test-alerts test-cluster lint lint-workflows lint-dependencies crd docs bench bench-tls bench-durability bench-recovery bench-switchover bench-room bench-failover bench-fleet chaos

build:
	scripts/need compiler
	cargo build --release --locked

demo: build
	scripts/need redis
	target/release/rolecall demo $(ARGS)

compile-tests:
	scripts/need compiler
	cargo test --workspace --locked --no-run

test:
	scripts/need compiler redis fake-dns
	cargo test --workspace --locked

test-all:
	.ci/run
	scripts/test-beyond-gate

gate-versions:
	scripts/need compiler fake-dns netns
	tests=$$(scripts/gate-tests versions loopback) && \
		scripts/with-each-server cargo test --workspace --locked --test loopback -- --include-ignored --exact $$tests
	scripts/with-each-server cargo test --workspace --locked --lib real_server

# It runs the binary that the tests have compiled, where the other cluster targets build the Dockerfile.
gate-cluster: compile-cluster-tests
	tests=$$(scripts/gate-tests cluster cluster) && \
		LAB_BINARY=$${CARGO_TARGET_DIR:-target}/debug/rolecall $(CLUSTER_TESTS) --exact $$tests

test-planted:
	scripts/need compiler
	scripts/test-planted

test-model:
	scripts/need compiler
	cargo test --workspace --locked --lib longer_histories -- --ignored

fuzz:
	scripts/need compiler c++
	scripts/fuzz $(ARGS)

test-packages:
	scripts/need compiler redis
	scripts/test-packages $(ARGS)

test-versions:
	scripts/need compiler fake-dns
	EXCEPT=$(TESTED) scripts/with-each-server cargo test --workspace --locked --test loopback -- $(addprefix --skip=,$(ANY_SERVER))
	scripts/with-each-server cargo test --workspace --locked --lib real_server
	cargo test --workspace --locked --test versions

test-clients:
	scripts/need compiler redis
	scripts/install-clients
	.tools/python/bin/ruff check tests/clients
	.tools/python/bin/ruff format --check tests/clients
	cd tests/clients && npm run --silent lint
	rubocop tests/clients/workers
	cargo test --workspace --locked --test clients -- workers:: $(ARGS)
	scripts/with-each-server cargo test --workspace --locked --test clients -- --skip workers:: $(ARGS)

test-alerts:
	scripts/need prometheus
	env promtool test rules tests/monitoring/alerts.yaml

compile-cluster-tests:
	scripts/need compiler prometheus
	cargo test --workspace --locked --test cluster --test program --no-run

test-cluster: compile-cluster-tests
	$(CLUSTER_TESTS) --skip upgrade:: $(ARGS)

test-upgrade: compile-cluster-tests
	tests/lab/lab install
	released=$$(scripts/build-released) && RELEASED=$$released $(CLUSTER_TESTS) upgrade:: --nocapture

crd:
	cargo run --quiet --locked -- crd > charts/rolecall/crds/redisfailovers.yaml

docs:
	WRITE_DOCS=1 cargo test --workspace --locked --bin rolecall reference

lint:
	scripts/need compiler shellcheck
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --workspace --test versions --test clients --test cluster --locked -- -D warnings
	shellcheck --external-sources .ci/run scripts/* tests/lab/lab

lint-workflows:
	scripts/conda-install "$(CURDIR)/.tools/actionlint" actionlint
	.tools/actionlint/bin/actionlint

lint-dependencies:
	scripts/conda-install "$(CURDIR)/.tools/cargo-deny" cargo-deny
	.tools/cargo-deny/bin/cargo-deny --locked check licenses sources

bench: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- speed $(ARGS)

bench-tls: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- tls $(ARGS)

bench-durability: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- durability $(ARGS)

bench-recovery: build
	scripts/need redis peers
	cargo run --release --locked -p rolecall-bench -- recovery $(ARGS)

bench-switchover: build
	scripts/with-each-server cargo run --release --locked -p rolecall-bench -- switchover $(ARGS)

bench-room:
	scripts/need compiler
	cargo run --release --locked -p rolecall-bench -- room

bench-failover bench-fleet chaos:
	scripts/need compiler
	cargo build --locked -p rolecall-bench
	scripts/in-lab target/debug/rolecall-bench $(@:bench-%=%) $(ARGS)
