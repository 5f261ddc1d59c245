# A short front for CMake.
BUILD ?= build
JOBS ?= $(shell nproc)
COMPILE = cmake --build $(BUILD) -j $(JOBS) --target

.PHONY: all configure test clean
all: configure
	@$(COMPILE) all

configure:
	@test -f $(BUILD)/build.ninja || cmake -S . -B $(BUILD) -G Ninja

test: configure
	@$(COMPILE) all quick_tests
	@ctest --test-dir $(BUILD) -L quick --output-on-failure

clean:
	rm -rf $(BUILD)
