# A short front for CMake. See docs/building.md.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
export NO_FETCH JOBS

COMPILE = cmake --build $(BUILD) -j $(JOBS) --target
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(CMAKE_FLAGS)

.PHONY: all configure configure-tests demo test test-all install clean
.NOTPARALLEL:

all: configure
	@$(COMPILE) all

configure:
	@scripts/packages build
	@test -f $(BUILD)/build.ninja -a -z "$(CMAKE_FLAGS)" || $(CONFIGURE)

configure-tests:
	@scripts/packages build test
	@$(CONFIGURE) -DWEFT_TESTS=ON

demo: all
	@BUILD=$(BUILD) scripts/demo

test: configure-tests
	@$(COMPILE) all quick_tests
	@scripts/run-tests $(BUILD) -L quick -R '$(or $(SUITE),.)'

# Slow tests that lack a package skip, and say so.
test-all: configure-tests
	@scripts/packages slow || true
	@BUILD=$(BUILD) scripts/packages conda || true
	@$(COMPILE) all quick_tests slow_tests
	@scripts/run-tests $(BUILD) -R '$(or $(SUITE),.)'

install: all
	@cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD)
