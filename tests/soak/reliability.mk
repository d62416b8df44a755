# The faults and the long runs of docs/reliability.md.
.PHONY: overload-gpu soak pushes simulation guard-simulation test-tsan

# It reads the step's memory, so it is rebuilt whenever the worker is.
$(BUILD)/tests/preload/wild_page.so: tests/preload/wild_page.c daemon/protocol/step_memory.c \
		$(BUILD)/obj/daemon/worker/main.o
	@mkdir -p $(@D) && $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -shared -fPIC -o $@ $(filter %.c,$^)
test-programs gpu-programs: $(BUILD)/tests/preload/wild_page.so
test-programs: $(BUILD)/tests/preload/no_flock.so
plain-marked-programs: $(BUILD)/tests/preload/bad_disk.so $(BUILD)/tests/preload/kill_switch.so

overload-gpu: gpu-programs $(PYTHON_READY) ## 1,024 uneven requests at once on a GPU, against the memory plan
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.overload $(OVERLOAD_FLAGS)

SOAK_MINUTES ?= 30
soak: $(PROGRAMS) $(PYTHON_READY) ## traffic, swaps, roll-outs, cancellations and worker kills, for SOAK_MINUTES=30
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.soak.soak --minutes $(SOAK_MINUTES) $(SOAK_FLAGS)

pushes: $(PROGRAMS) $(PYTHON_READY) ## a trainer's 1,000 pushes beside traffic: memory, disk and speed must stay flat
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.soak.pushes

SIMULATION_SEEDS ?= 1000
simulation: $(BUILD)/tests/unit/scheduler/test_simulation ## the scheduler through millions of simulated steps
	LORAD_SIMULATION_SEEDS=$(SIMULATION_SEEDS) $<

guard-simulation: $(BUILD)/tests/unit/test_guard ## how often and how soon the guard ends simulated canaries
	LORAD_GUARD_TRIALS=100 $<

TSAN_TESTS ?= $(RUNNERS) $(CPU_FOLDERS)
test-tsan: $(PYTHON_READY) | $(BUILD)/installed/test ## the unit and end-to-end tests under TSan
	@$(MAKE) BUILD=$(BUILD)/tsan SANITIZE=thread CFLAGS='-O2 -g' test-programs
	$(call pytest,$(BUILD)/tsan,tsan,$(TSAN_TESTS))
	$(call summary,tsan)
