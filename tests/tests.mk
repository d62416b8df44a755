# The tests' programs, and the runs that need no GPU.
.PHONY: test test-programs test-sanitized-programs test-hub state-folder

# Each test_*.c below tests/unit is a program, and the other files there are shared by all of them.
UNIT_TESTS := $(call below,tests/unit,test_*.c)
$(call parts,tests/unit): | $(BUILD)/installed/test
$(BUILD)/libunit.a: $(filter-out $(call objects,$(UNIT_TESTS)),$(call parts,tests/unit)) $(CPU_OBJECTS)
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

test-programs: $(PROGRAMS) $(BUILD)/tests/drivers/kernels-cpu $(call programs,$(UNIT_TESTS) \
	tests/drivers/*.c)

test-sanitized-programs: $(LOOP_OBJECTS) | $(BUILD)/installed/test
	@$(MAKE) BUILD=$(BUILD)/asan SANITIZE=address,undefined CFLAGS='-O1 -g' WORKER_LOOPS='$(LOOP_OBJECTS)' \
		test-programs fuzz-programs

# $(call pytest,BUILD,REPORT,ARGUMENTS). A failure shows in the report, which the summary reads.
pytest = rm -f $(BUILD)/$(2).xml; LORAD_BUILD=$(1) $(PYTHON) -m pytest -q --junitxml=$(BUILD)/$(2).xml $(3) || true
summary = @$(PYTHON) tests/support/summary.py $(patsubst %,$(BUILD)/%.xml,$(1))
CPU_TESTS := -n $(shell echo $$(( $(CORES) < 8 ? $(CORES) + 1 : 8 ))) --dist worksteal -m 'not hub' tests/unit tests/component tests/e2e

test: test-programs test-sanitized-programs $(if $(NVCC),cuda-compiles) $(PYTHON_READY) ## all tests that need no GPU or hub, plain and under ASan and UBSan
	$(call pytest,$(BUILD),plain,$(CPU_TESTS))
	$(call pytest,$(BUILD)/asan,sanitized,$(CPU_TESTS) tests/fuzz)
	$(call summary,plain sanitized)

test-hub: test-programs $(PYTHON_READY) ## the tests that download the demo's model
	$(call pytest,$(BUILD),hub,-m hub tests/component tests/e2e)
	$(call summary,hub)

state-folder: $(PROGRAMS) $(PYTHON_READY) ## after a migration, keep a state folder of the new schema in tests/states
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.states.record
