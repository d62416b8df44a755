# The fuzz targets are built twice. `make fuzz` has clang build the library again, with the coverage
# that guides libFuzzer. `make test` links the same targets to the sanitized library that it has
# anyway: a short run gains little from guidance, and without it a seed gives the same inputs.

.PHONY: fuzz fuzz-programs
TEST_PACKAGES += libclang-rt-dev
FUZZ_SECONDS ?= 600
FUZZ_CC ?= clang
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.c)))

# Debian has one for each version of clang, and any of them serves gcc.
LIBFUZZER = $(lastword $(shell ls /usr/lib/llvm-*/lib/clang/*/lib/linux/libclang_rt.fuzzer-$$(uname -m).a)) -lstdc++

$(BUILD)/tests/fuzz/targets/%: $(BUILD)/obj/tests/fuzz/targets/%.o $(call objects,tests/fuzz/*.c) $(LIBRARY)
	@$(LINK) $(LIBFUZZER)

# It reads with loractl's code, which has to come before the library.
$(BUILD)/tests/fuzz/targets/data: $(BUILD)/obj/tests/fuzz/targets/data.o $(call objects,tests/fuzz/*.c) \
	$(call parts,tui) $(LIBRARY)
	@$(LINK) $(LIBFUZZER)

fuzz-programs: $(FUZZ_TARGETS:%=$(BUILD)/tests/fuzz/targets/%)

fuzz: $(PYTHON_READY) | $(BUILD)/installed/test ## each fuzz target for FUZZ_SECONDS (600), under ASan and UBSan
	@.ci/install clang
	@$(MAKE) BUILD=$(BUILD)/fuzz CC='$(FUZZ_CC)' CPPFLAGS=-Wno-unknown-warning-option CFLAGS='-O1 -g' \
		SANITIZE=fuzzer-no-link,address,undefined LDFLAGS=-fsanitize=fuzzer LIBFUZZER= fuzz-programs
	$(PYTHON) -m tests.fuzz.run $(BUILD)/fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)
