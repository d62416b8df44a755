# make demo    install what is missing, build, and answer one prompt with three adapters
# make test    install what is missing, build, and run every test that needs no GPU or hub
# make help    the other targets

MAKEFLAGS += --no-builtin-rules --no-print-directory
CORES := $(shell nproc)
ifeq ($(MAKELEVEL)$(filter -j%,$(MAKEFLAGS)),0)
MAKEFLAGS += -j$(CORES)
endif
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all
.PHONY: all help deps clean demo demo-top capture test test-programs test-sanitized-programs test-hub test-gpu \
	gpu-programs bench bench-gpu bench-catalog bench-perplexity oracle harness lint lint-format lint-includes lint-python format \
	state-folder

BUILD ?= build
VENV ?= .venv
ORACLE_VENV ?= .venv-oracle
PYTHON ?= $(VENV)/bin/python

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' $(filter-out %.d,$(MAKEFILE_LIST)) \
		| awk -F'|' '{printf "make %-14s %s\n", $$1, $$2}'

clean: ## remove what was built
	rm -rf $(BUILD)

# ---- What a fresh machine lacks

BUILD_PACKAGES := gcc g++ libc6-dev pkg-config ca-certificates python3 curl libjansson-dev \
	libutf8proc-dev libssl-dev libpcre2-dev libcurl4-openssl-dev libevent-dev libsqlite3-dev \
	libzip-dev libxxhash-dev libncurses-dev
TEST_PACKAGES := libcmocka-dev python3-venv openssl tmux prometheus haproxy zsh groff-base systemd
LINT_PACKAGES := clang-format clang-tidy

# A chain, because apt runs one installation at a time.
$(BUILD)/installed/build: Makefile
	@.ci/install $(BUILD_PACKAGES) && mkdir -p $(@D) && touch $@
$(BUILD)/installed/test: $(BUILD)/installed/build
	@.ci/install $(TEST_PACKAGES) && touch $@
$(BUILD)/installed/lint: $(BUILD)/installed/test
	@.ci/install $(LINT_PACKAGES) && touch $@

$(VENV)/installed: tests/requirements.txt
$(ORACLE_VENV)/installed: tests/oracle/requirements.txt
$(VENV)/installed $(ORACLE_VENV)/installed: | $(BUILD)/installed/test
	python3 -m venv $(@D)/ && $(@D)/bin/pip install --quiet -r $^ && touch $@

$(VENV)/clients: tests/requirements-clients.txt $(VENV)/installed
	$(@D)/bin/pip install --quiet --no-deps -r $< && touch $@

# With PYTHON set to an interpreter that has the packages already, no environment is made.
PYTHON_READY := $(if $(filter $(VENV)/%,$(PYTHON)),$(VENV)/clients)

deps: $(BUILD)/installed/build ## install the system packages that the build needs

# ---- C

LIBRARIES := jansson libutf8proc libcrypto libpcre2-8 libcurl libevent libevent_pthreads sqlite3 \
	libzip libxxhash ncursesw
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Idaemon
CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
	-Wformat=2 -Wno-format-truncation
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	-fno-omit-frame-pointer)
LIBS = -Wl,--as-needed $(shell pkg-config --libs $(LIBRARIES)) -lm -pthread
LINK = mkdir -p $(@D) && $(CC) $(SANITIZERS) $(LDFLAGS) -o $@ $^ $(LIBS)
ARCHIVE = rm -f $@ && $(AR) qcsT $@ $^

objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(wildcard $(1))))
programs = $(patsubst %,$(BUILD)/%,$(basename $(wildcard $(1))))

LIBRARY := $(BUILD)/liblorad.a
CPU_OBJECTS := $(call objects,kernels/cpu/*.c)
$(CPU_OBJECTS): CFLAGS += -O3 # -O2 leaves the kernels' plain loops scalar

$(BUILD)/obj/%.o: %.c | $(BUILD)/installed/build
	@mkdir -p $(@D) && echo "CC $<"
	@$(CC) $(LANGUAGE) $(CPPFLAGS) $(WARNINGS) $(SANITIZERS) $(CFLAGS) -MMD -MP -c -o $@ $<

$(LIBRARY): $(filter-out %/main.o,$(call objects,daemon/*.c daemon/*/*.c daemon/*/*/*.c db/*.c kernels/*.c))
	@$(ARCHIVE)

$(BUILD)/lorad: $(BUILD)/obj/daemon/main.o $(LIBRARY)
	@$(LINK)

$(BUILD)/lorad-cpu: $(BUILD)/obj/daemon/worker/main.o $(CPU_OBJECTS) $(LIBRARY)
	@$(LINK)

$(BUILD)/loractl: $(call objects,tui/*.c tui/*/*.c) $(LIBRARY)
	@$(LINK)

PROGRAMS := $(BUILD)/lorad $(BUILD)/lorad-cpu $(BUILD)/loractl

# ---- CUDA. Machine code for Ampere and Hopper, and PTX that later cards compile when they start.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
CUDA_ARCHITECTURES ?= '-gencode=arch=compute_80,code=[sm_80,compute_80]' -gencode=arch=compute_90a,code=sm_90a
CUDA_LIBRARY_PATH = $(abspath $(dir $(realpath $(NVCC)))../lib64)
LINK_CUDA = $(LINK) -L$(CUDA_LIBRARY_PATH) -Wl,-rpath,$(CUDA_LIBRARY_PATH) -lcublasLt \
	-lcudart_static -lstdc++ -ldl -lrt
CUDA_OBJECTS := $(call objects,kernels/cuda/*.cu)

$(BUILD)/obj/%.o: %.cu | $(BUILD)/installed/build
	@mkdir -p $(@D) && echo "NVCC $<"
	@$(NVCC) -std=c++17 -O3 -I. $(CUDA_ARCHITECTURES) -Werror all-warnings \
		-Xcompiler -Wall,-Wextra,-Werror -MMD -MP -c -o $@ $<

$(BUILD)/lorad-cuda: $(BUILD)/obj/daemon/worker/main.o $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)

all: $(PROGRAMS) $(if $(NVCC),$(BUILD)/lorad-cuda) ## the programs, with lorad-cuda where nvcc is found

demo: $(PROGRAMS) ## one prompt, answered by a real model and three adapters in one batch
	python3 docs/demo/demo.py $(BUILD)/lorad

demo-top: $(PROGRAMS) ## the console, on that model under load with more adapters than fit
	python3 docs/demo/top.py $(BUILD)

capture: $(PROGRAMS) $(PYTHON_READY) ## take docs/images/top.png again
	@.ci/install fonts-dejavu-core
	LORAD_BUILD=$(BUILD) PYTHONPATH=. $(PYTHON) docs/demo/capture.py docs/images/top.png

# ---- Tests

# Each tests/unit/test_*.c is a program, and the other files there are shared by all of them.
$(call objects,tests/unit/*.c): | $(BUILD)/installed/test
$(BUILD)/libunit.a: $(call objects,$(filter-out tests/unit/test_%,$(wildcard tests/unit/*.c))) $(CPU_OBJECTS)
	@$(ARCHIVE)
$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.o $(BUILD)/libunit.a $(LIBRARY)
	@$(LINK) -lcmocka

# Drivers are small programs through which the Python tests reach one module.
$(BUILD)/tests/drivers/%: $(BUILD)/obj/tests/drivers/%.o $(LIBRARY)
	@$(LINK)

$(BUILD)/tests/preload/%.so: tests/preload/%.c | $(BUILD)/installed/build
	@mkdir -p $(@D) && $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -shared -fPIC -o $@ $<

KERNEL_DRIVER := $(call objects,tests/drivers/kernels/*.c)
$(BUILD)/tests/drivers/kernels-cpu: $(KERNEL_DRIVER) $(CPU_OBJECTS) $(LIBRARY)
	@$(LINK)
$(BUILD)/tests/drivers/kernels-cuda: $(KERNEL_DRIVER) $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)

$(BUILD)/tests/bench/step: $(BUILD)/obj/tests/bench/step.o $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)
$(BUILD)/tests/bench/null_worker: $(BUILD)/obj/tests/bench/null_worker.o $(LIBRARY)
	@$(LINK)
$(BUILD)/tests/bench/bandwidth: $(BUILD)/obj/tests/bench/bandwidth.o
	@$(LINK_CUDA)

test-programs: $(BUILD)/tests/preload/kill_switch.so
test-programs: $(PROGRAMS) $(BUILD)/tests/drivers/kernels-cpu $(call programs,tests/unit/test_*.c \
	tests/drivers/*.c)

test-sanitized-programs: | $(BUILD)/installed/test
	@$(MAKE) BUILD=$(BUILD)/asan SANITIZE=address,undefined CFLAGS='-O1 -g' test-programs fuzz-programs

gpu-programs: $(PROGRAMS) $(addprefix $(BUILD)/,lorad-cuda tests/drivers/kernels-cpu \
	tests/drivers/kernels-cuda tests/bench/step tests/bench/bandwidth tests/bench/null_worker)

# $(call pytest,BUILD,REPORT,ARGUMENTS). A failure shows in the report, which the summary reads.
pytest = rm -f $(BUILD)/$(2).xml; LORAD_BUILD=$(1) $(PYTHON) -m pytest -q --junitxml=$(BUILD)/$(2).xml $(3) || true
summary = @$(PYTHON) tests/summary.py $(patsubst %,$(BUILD)/%.xml,$(1))
CPU_TESTS := -n $(shell echo $$(( $(CORES) < 8 ? $(CORES) + 1 : 8 ))) --dist worksteal -m 'not hub' tests/unit tests/e2e

test: test-programs test-sanitized-programs $(if $(NVCC),gpu-programs) $(PYTHON_READY) ## all tests that need no GPU or hub, plain and under ASan and UBSan
	$(call pytest,$(BUILD),plain,$(CPU_TESTS))
	$(call pytest,$(BUILD)/asan,sanitized,$(CPU_TESTS) tests/fuzz)
	$(call summary,plain sanitized)

test-hub: test-programs $(PYTHON_READY) ## the tests that download the demo's model
	$(call pytest,$(BUILD),hub,-m hub tests/e2e)
	$(call summary,hub)

# `make -o gpu-programs test-gpu` runs programs that were built on another machine.
GPU_TESTS := tests/gpu $(patsubst %,tests/e2e/test_%.py,answers adapter_features sampling recovery speculation \
	shards replicas quantized mixtral)
test-gpu: export LORAD_TEST_DEVICE := cuda
test-gpu: gpu-programs $(PYTHON_READY) ## answers, kernels against their CPU twins, and compute-sanitizer
	$(call pytest,$(BUILD),gpu,-n 8 --dist loadgroup -m 'not hub' $(GPU_TESTS))
	$(call summary,gpu)

# One after the other, so that neither disturbs the other's times.
bench: bench-catalog ## bench-catalog, bench-gpu if there is a GPU, and bench-perplexity
	@if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) bench-gpu; else echo "No GPU, so no bench-gpu."; fi
	@$(MAKE) bench-perplexity

bench-gpu: gpu-programs $(PYTHON_READY) ## speed on a GPU, through the socket
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.gpu $(BENCH_FLAGS)

bench-catalog: $(PROGRAMS) $(PYTHON_READY) ## what 10,000 adapters cost start-up, ls and the step; needs no GPU
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.catalog

bench-perplexity: $(PROGRAMS) $(PYTHON_READY) ## the demo model's perplexity under each --quantize mode; needs the hub
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.perplexity

$(ORACLE_VENV)/quantizers: tests/oracle/quantizers.txt $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/pip install --quiet --no-deps --upgrade --target $@ -r $<
	rm -rf $@/tests # one of them ships a package that would hide ours

oracle: $(ORACLE_VENV)/quantizers ## regenerate the expected values with transformers and PEFT
	$(ORACLE_VENV)/bin/python -m tests.oracle.generate

harness: $(PROGRAMS) $(ORACLE_VENV)/installed ## lm-evaluation-harness through lorad, against transformers and PEFT
	LORAD_BUILD=$(BUILD) $(ORACLE_VENV)/bin/python -m tests.oracle.harness

include tests/fuzz/fuzz.mk
include tests/gpu/gpu.mk
include tests/soak/reliability.mk

state-folder: $(PROGRAMS) $(PYTHON_READY) ## after a migration, keep a state folder of the new schema in tests/states
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.states.record

include docs/deploy/install.mk
include tests/deploy/deploy.mk

# ---- Lint

sources = $(shell find daemon db docs kernels tests tui -name '$(1)' 2>/dev/null)
C_FILES := $(call sources,*.c)
FORMATTED := $(C_FILES) $(call sources,*.h) $(call sources,*.cu) $(call sources,*.cuh)
TYPED_PYTHON := $(filter-out tests/e2e/% tests/gpu/% tests/twin/% tests/unit/%,$(call sources,*.py))

# The analyzer's usual budget of paths for each function would take a quarter of an hour on two cores.
ANALYZER_NODES ?= 20000

# Depending on the object redoes a file when one of its headers changes.
$(BUILD)/tidy/%.ok: %.c $(BUILD)/obj/%.o .clang-tidy | $(BUILD)/installed/lint
	@mkdir -p $(@D) && echo "TIDY $<"
	@clang-tidy --quiet $< -- $(LANGUAGE) -Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES) \
		>$@ 2>&1 || { cat $@; false; }

lint-format: | $(BUILD)/installed/lint
	@clang-format --dry-run --Werror $(FORMATTED)

lint-includes: | $(BUILD)/installed/build
	@python3 tests/includes.py

lint-python: $(PYTHON_READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	@$(PYTHON) -m mypy $(TYPED_PYTHON)

lint: lint-format lint-includes lint-python $(patsubst %.c,$(BUILD)/tidy/%.ok,$(C_FILES)) ## clang-format, clang-tidy, ruff, mypy and the direction of includes

format: $(PYTHON_READY) | $(BUILD)/installed/lint ## reformat the C, CUDA and Python
	@clang-format -i $(FORMATTED)
	$(PYTHON) -m ruff format .

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
