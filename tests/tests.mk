# The tests' programs, and the runs that need no GPU.
.PHONY: test test-plain test-sanitized test-hub state-folder
.PHONY: test-programs test-sanitized-programs plain-marked-programs marked-tests unmarked-tests

# Each test_*.c below tests/unit is a program, and the other files there are shared by all of them.
UNIT_TESTS := $(call below,tests/unit,test_*.c)
$(call parts,tests/unit): | $(BUILD)/installed/test
$(BUILD)/libunit.a: $(filter-out $(call objects,$(UNIT_TESTS)),$(call parts,tests/unit)) $(CPU_OBJECTS)
	@$(ARCHIVE)
$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.o $(BUILD)/libunit.a $(LIBRARY)
	@$(LINK) -lcmocka
$(BUILD)/tests/unit/test_statistics: $(BUILD)/obj/tui/eval/statistics.o

# Drivers are small programs through which the Python tests reach one module.
$(BUILD)/tests/drivers/%: $(BUILD)/obj/tests/drivers/%.o $(LIBRARY)
	@$(LINK)

$(BUILD)/tests/preload/%.so: tests/preload/%.c | $(BUILD)/installed/build
	@mkdir -p $(@D) && $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -shared -fPIC -o $@ $<

KERNEL_DRIVER := $(call objects,tests/drivers/kernels/*.c)
$(BUILD)/tests/drivers/kernels-cpu: $(KERNEL_DRIVER) $(CPU_OBJECTS) $(LIBRARY)
	@$(LINK)

# What the tests that are marked plain_build run, and then what all tests do.
plain-marked-programs: $(PROGRAMS) $(addprefix $(BUILD)/tests/,drivers/hub drivers/text unit/scheduler/test_simulation)
test-programs: plain-marked-programs $(BUILD)/tests/drivers/kernels-cpu $(call programs,$(UNIT_TESTS) \
	tests/drivers/*.c)

# Compiling is a third of `make test`. So the sanitized build optimizes, lightly, only the code in whose
# loops the tests spend their time.
HOT_CODE := kernels daemon/base daemon/engine daemon/text daemon/formats/tensors daemon/adapters/pack \
	tests/unit/scheduler
ifdef HOT_CFLAGS
$(call parts,$(HOT_CODE)): override CFLAGS += $(HOT_CFLAGS)
endif
# The tests start thousands of processes, and each starts a fifth sooner with less to relocate.
QUICK_START := -fuse-ld=mold -no-pie -static-libasan -static-libubsan
test-sanitized-programs: $(LOOP_OBJECTS) | $(BUILD)/installed/test
	@$(MAKE) BUILD=$(BUILD)/asan SANITIZE=address,undefined CFLAGS=-g1 HOT_CFLAGS=-Og LDFLAGS='$(QUICK_START)' \
		WORKER_LOOPS='$(LOOP_OBJECTS)' test-programs fuzz-programs

# $(call pytest,BUILD,REPORT,ARGUMENTS). A failure shows in the report, which the summary reads.
pytest = rm -f $(BUILD)/$(2).xml; LORAD_BUILD=$(1) $(PYTHON) -m pytest -q --durations=10 \
	--junitxml=$(BUILD)/$(2).xml $(3) || true
summary = @$(PYTHON) tests/support/summary.py $(patsubst %,$(BUILD)/%.xml,$(1))

# Twice as many runners as cores, since a test often waits. Libraries' own threads would only spin.
RUNNERS := -n $(shell echo $$(( $(CORES) < 4 ? 2 * $(CORES) : 8 ))) --dist worksteal -m 'not hub'
CPU_FOLDERS := tests/unit tests/component tests/e2e

# The few tests that are marked plain_build run meanwhile, and report afterwards.
PLAIN_RUNNERS := -n $(shell echo $$(( $(CORES) < 4 ? 0 : 3 )))

test test-plain test-sanitized: export OPENBLAS_NUM_THREADS := 1
test test-plain test-sanitized: export RAYON_NUM_THREADS := 1

# They often wait, so they would waste one of make's jobs while there is still code to compile.
marked-tests: $(PYTHON_READY) plain-marked-programs | test-sanitized-programs
	$(call pytest,$(BUILD),plain,$(PLAIN_RUNNERS) $(CPU_FOLDERS) -m 'not hub and plain_build' >$(BUILD)/plain.log 2>&1)

unmarked-tests: $(PYTHON_READY) test-sanitized-programs
	$(call pytest,$(BUILD)/asan,sanitized,$(RUNNERS) $(CPU_FOLDERS) tests/fuzz -m 'not hub and not plain_build')

test: marked-tests unmarked-tests ## each test that needs no GPU or hub, once, most under ASan and UBSan
	@cat $(BUILD)/plain.log
	$(call summary,sanitized plain)

test-plain: $(PYTHON_READY) test-programs ## all of them but the fuzz targets, without sanitizers
	$(call pytest,$(BUILD),plain,$(RUNNERS) $(CPU_FOLDERS))
	$(call summary,plain)

test-sanitized: $(PYTHON_READY) test-sanitized-programs ## all of them under ASan and UBSan
	$(call pytest,$(BUILD)/asan,sanitized,$(RUNNERS) $(CPU_FOLDERS) tests/fuzz)
	$(call summary,sanitized)

test-hub: test-programs $(PYTHON_READY) ## the tests that download real models
	$(call pytest,$(BUILD),hub,-m hub tests/component tests/e2e)
	$(call summary,hub)

state-folder: $(PROGRAMS) $(PYTHON_READY) ## after a migration, keep a state folder of the new schema in tests/states
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.states.record
