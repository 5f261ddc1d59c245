# A short front for CMake. See docs/installing.md and docs/design/testing.md.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
export NO_FETCH JOBS UCX_PREFIX UCC_PREFIX OPENMPI_PREFIX MPICH_PREFIX

COMPILE = cmake --build $(BUILD) -j $(JOBS) --target
OPTIONS = $(strip $(CMAKE_FLAGS) $(foreach name,UCX UCC OPENMPI MPICH, \
                  $(if $($(name)_PREFIX),-DWEFT_$(name)_PREFIX=$($(name)_PREFIX))))
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(OPTIONS)

.PHONY: all headers configure configure-tests demo test test-all test-gpu fuzz install deb bench clean
.NOTPARALLEL:

all: headers configure
	@$(COMPILE) all
	@cat $(BUILD)/left-out.txt

headers:
	@BUILD=$(BUILD) scripts/packages headers

configure:
	@scripts/packages build
	@test -f $(BUILD)/build.ninja -a -z "$(OPTIONS)" || $(CONFIGURE)

configure-tests: headers
	@scripts/packages build test
	@$(CONFIGURE) -DWEFT_TESTS=ON

# It needs no front end, so it does not wait for their headers.
demo: configure
	@$(COMPILE) all
	@BUILD=$(BUILD) scripts/demo

test: configure-tests
	@$(COMPILE) all quick_tests
	@scripts/run-tests $(BUILD) -L quick -R '$(or $(SUITE),.)'

# Slow tests that lack a package skip, and say so.
test-all: configure-tests
	@scripts/packages slow || true
	@BUILD=$(BUILD) scripts/packages conda || true
	@BUILD=$(BUILD) scripts/packages perfetto || true
	@$(COMPILE) all quick_tests slow_tests
	@test "$(SUITE)" = python || scripts/run-tests $(BUILD) -R '$(or $(SUITE),.)'
	@test "$(or $(SUITE),python)" != python || BUILD=$(BUILD) scripts/python test

# The suites that CI runs on a stand-in for the driver, on a real GPU. It fetches nothing.
test-gpu: NO_FETCH = 1
test-gpu: configure
	@$(CONFIGURE) -DWEFT_TESTS=ON
	@$(COMPILE) weft_tool
	@if $(BUILD)/bin/weft info | grep '^  cuda  *unusable'; then \
	    echo "0 passed, 0 failed, all skipped: there is no usable GPU"; \
	else \
	    $(COMPILE) all gpu_tests && \
	    TEST_GPU=1 JOBS=1 scripts/run-tests $(BUILD) -L gpu -R '$(or $(SUITE),.)'; \
	fi

# libFuzzer on each parser, or on those that ONLY matches. It needs clang and its runtime.
fuzz: override BUILD := $(BUILD)-fuzz
fuzz:
	@scripts/packages build test lint
	@$(CONFIGURE) -DWEFT_TESTS=ON -DCMAKE_C_COMPILER=clang \
	    -DWEFT_SANITIZE=address,undefined,fuzzer-no-link
	@$(COMPILE) fuzz_slow_search
	@$(BUILD)/tests/fuzz/slow_search '*/$(or $(ONLY),*)'

install: all
	@scripts/packages manual || true
	@cmake --install $(BUILD) --prefix "$(PREFIX)"

deb: all
	@scripts/packages manual deb
	@cd $(BUILD) && cpack

bench: all
	@BUILD=$(BUILD) bench/all $(ONLY)

clean:
	rm -rf $(BUILD)
