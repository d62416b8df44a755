# make lint and make format.
.PHONY: lint lint-format lint-includes lint-python format

sources = $(call below,daemon db docs kernels tests tui,$(1))
C_FILES := $(call sources,*.c)
FORMATTED := $(C_FILES) $(call sources,*.h) $(call sources,*.cu) $(call sources,*.cuh)
TYPED_PYTHON := $(filter-out $(addprefix tests/,conftest.py clients/% component/% e2e/% gpu/% support/% twin/% unit/%),$(call sources,*.py))

# The analyzer's usual budget of paths for each function would take a quarter of an hour on two cores.
ANALYZER_NODES ?= 20000

# Depending on the object redoes a file when one of its headers changes. With the warnings, this also
# finds what would stop clang from building `make fuzz`.
$(BUILD)/tidy/%.ok: %.c $(BUILD)/obj/%.o .clang-tidy | $(BUILD)/installed/lint
	@mkdir -p $(@D) && echo "TIDY $<"
	@clang-tidy --quiet $< -- $(LANGUAGE) $(WARNINGS) -Wno-unknown-warning-option \
		-Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES) >$@ 2>&1 || { cat $@; false; }

lint-format: | $(BUILD)/installed/lint
	@clang-format --dry-run --Werror $(FORMATTED)

lint-includes: | $(BUILD)/installed/build
	@python3 tests/includes.py

$(VENV)/linters: tests/requirements-lint.txt $(VENV)/clients
	$(@D)/bin/pip install --quiet -r $< && touch $@
LINTERS_READY := $(if $(PYTHON_READY),$(VENV)/linters)

lint-python: $(LINTERS_READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	@$(PYTHON) -m mypy $(TYPED_PYTHON)

lint: $(if $(NVCC),cuda-compiles)
lint: lint-format lint-includes lint-python $(patsubst %.c,$(BUILD)/tidy/%.ok,$(C_FILES)) ## clang-format, clang-tidy, ruff, mypy, the direction of includes, and that the CUDA code compiles

format: $(LINTERS_READY) | $(BUILD)/installed/lint ## reformat the C, CUDA and Python
	@clang-format -i $(FORMATTED)
	$(PYTHON) -m ruff format .
