# make demo    install what is missing, build, and answer one prompt with four adapters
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
.PHONY: all help deps clean demo demo-top demo-training capture

BUILD ?= build
VENV ?= .venv
ORACLE_VENV ?= .venv-oracle
PYTHON ?= $(VENV)/bin/python
# Environments are made from the system's, which runs the tests about a third faster than pyenv's default build.
# One that exists keeps its interpreter, since making it again with another would break it.
BASE_PYTHON ?= /usr/bin/python3

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' $(filter-out %.d,$(MAKEFILE_LIST)) \
		| awk -F'|' '{printf "make %-17s %s\n", $$1, $$2}'

clean: ## remove what was built
	rm -rf $(BUILD)

# ---- What a fresh machine lacks

BUILD_PACKAGES := gcc g++ libc6-dev pkg-config ca-certificates python3 curl libjansson-dev \
	libutf8proc-dev libssl-dev libpcre2-dev libcurl4-openssl-dev libevent-dev libsqlite3-dev \
	libzip-dev libxxhash-dev libncurses-dev libexpat1-dev libhttp-parser-dev libcsv-dev libyaml-dev
TEST_PACKAGES := libcmocka-dev python3-venv openssl tmux prometheus haproxy zsh groff-base systemd mold
LINT_PACKAGES := clang-format clang-tidy

# A chain, because apt runs one installation at a time.
$(BUILD)/installed/build: Makefile
	@.ci/install $(BUILD_PACKAGES) && mkdir -p $(@D) && touch $@
$(BUILD)/installed/test: $(BUILD)/installed/build
	@.ci/install $(TEST_PACKAGES) && touch $@
$(BUILD)/installed/lint: $(BUILD)/installed/test
	@.ci/install $(LINT_PACKAGES) && touch $@

# Most of these packages' modules are never imported, so each is compiled when it first is, and kept.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/installed: tests/requirements.txt
$(ORACLE_VENV)/installed: tests/oracle/requirements.txt
$(VENV)/installed $(ORACLE_VENV)/installed: | $(BUILD)/installed/test
	test -x $(@D)/bin/pip || $(BASE_PYTHON) -m venv $(@D)/
	$(@D)/bin/pip install --quiet --no-compile -r $^ && touch $@

$(VENV)/clients: tests/requirements-clients.txt $(VENV)/installed
	$(@D)/bin/pip install --quiet --no-deps -r $< && touch $@

# With PYTHON set to an interpreter that has the packages already, no environment is made.
PYTHON_READY := $(if $(filter $(VENV)/%,$(PYTHON)),$(VENV)/clients)

deps: $(BUILD)/installed/build ## install the system packages that the build needs

# ---- C

LIBRARIES := jansson libutf8proc libcrypto libpcre2-8 libcurl libevent libevent_pthreads sqlite3 \
	libzip libxxhash ncursesw expat libssl libevent_openssl yaml-0.1
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Idaemon
CFLAGS ?= -O2 -g1 # -g1 gives a backtrace its lines, and compiles a sixth faster than -g
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
	-Wformat=2 -Wno-format-truncation
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	-fno-omit-frame-pointer)
LIBS = -Wl,--as-needed $(shell pkg-config --libs $(LIBRARIES)) -lhttp_parser -lcsv -lm -pthread
LINK = mkdir -p $(@D) && $(CC) $(SANITIZERS) $(LDFLAGS) -o $@ $^ $(LIBS)
ARCHIVE = rm -f $@ && $(AR) qcsT $@ $^

objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(wildcard $(1))))
below = $(sort $(shell find $(1) -name '$(2)'))
# The C files below these folders, less those that only one program links.
parts = $(filter-out %/main.o %/man_page.o,$(call objects,$(call below,$(1),*.c)))
programs = $(patsubst %,$(BUILD)/%,$(basename $(wildcard $(1))))

LIBRARY := $(BUILD)/liblorad.a
CPU_OBJECTS := $(call objects,kernels/cpu/*.c kernels/cpu/*/*.c)
$(CPU_OBJECTS): CFLAGS += -O3 # -O2 leaves the kernels' plain loops scalar

$(BUILD)/obj/%.o: %.c | $(BUILD)/installed/build
	@mkdir -p $(@D) && echo "CC $<"
	@$(CC) $(LANGUAGE) $(CPPFLAGS) $(WARNINGS) $(SANITIZERS) $(CFLAGS) -MMD -MP -c -o $@ $<

$(LIBRARY): $(call parts,daemon db) $(call objects,kernels/*.c)
	@$(ARCHIVE)

$(BUILD)/lorad: $(BUILD)/obj/daemon/main.o $(LIBRARY)
	@$(LINK)

# Sanitizers slow the innermost loops many times over. So `make test` gives its sanitized worker the
# plain ones, and checks them sanitized through the kernels' driver and the unit tests.
LOOP_OBJECTS := $(call objects,$(patsubst %,kernels/cpu/loops/%.c,portable avx2 avx512 amx))
WORKER_LOOPS ?= $(LOOP_OBJECTS)
$(BUILD)/lorad-cpu: $(BUILD)/obj/daemon/worker/main.o $(filter-out $(LOOP_OBJECTS),$(CPU_OBJECTS)) \
	$(WORKER_LOOPS) $(LIBRARY)
	@$(LINK)

$(BUILD)/loractl: $(BUILD)/obj/tui/main.o $(call parts,tui) $(LIBRARY)
	@$(LINK)

PROGRAMS := $(BUILD)/lorad $(BUILD)/lorad-cpu $(BUILD)/loractl

# ---- CUDA. Machine code for Ampere and Hopper, and PTX that later cards compile when they start.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
CUDA_ARCHITECTURES ?= '-gencode=arch=compute_80,code=[sm_80,compute_80]' -gencode=arch=compute_90a,code=sm_90a
CUDA_LIBRARY_PATH = $(abspath $(dir $(realpath $(NVCC)))../lib64)
LINK_CUDA = $(LINK) -L$(CUDA_LIBRARY_PATH) -Wl,-rpath,$(CUDA_LIBRARY_PATH) -lcublasLt \
	-lcudart_static -lstdc++ -ldl -lrt
CUDA_OBJECTS := $(call objects,kernels/cuda/*.cu kernels/cuda/*/*.cu)

COMPILE_CUDA = mkdir -p $(@D) && echo "NVCC $<" && $(NVCC) -std=c++17 -O3 -I. $(CUDA_ARCHITECTURES) \
	-Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror -MMD -MP -c -o $@ $<

$(BUILD)/obj/%.o: %.cu | $(BUILD)/installed/build
	@$(COMPILE_CUDA)

$(BUILD)/lorad-cuda: $(BUILD)/obj/daemon/worker/main.o $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)

all: $(PROGRAMS) $(if $(NVCC),$(BUILD)/lorad-cuda) ## the programs, with lorad-cuda where nvcc is found

demo: $(PROGRAMS) ## one prompt, answered by a real model and four adapters in one batch
	python3 docs/demo/demo.py $(BUILD)/lorad

demo-top: $(PROGRAMS) ## the console, on that model under load with more adapters than fit
	python3 docs/demo/top.py $(BUILD)

demo-training: $(PROGRAMS) $(ORACLE_VENV)/installed ## train an adapter for that model through lorad, and plot the reward
	$(ORACLE_VENV)/bin/python -m docs.demo.reinforce $(BUILD)/lorad $(BUILD)/reward.png

capture: $(PROGRAMS) $(PYTHON_READY) ## take docs/images/top.png again
	@.ci/install fonts-dejavu-core
	LORAD_BUILD=$(BUILD) PYTHONPATH=. $(PYTHON) docs/demo/capture.py docs/images/top.png

# ---- The rest lies beside what it runs. tests.mk has functions for the others, so it comes first.

include tests/tests.mk
include tests/lint.mk
include docs/deploy/install.mk
include $(wildcard tests/*/*.mk)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
