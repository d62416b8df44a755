# The long runs of docs/reliability.md.
.PHONY: overload-gpu

# It reads the step's memory, so it is rebuilt whenever the worker is.
$(BUILD)/tests/preload/wild_page.so: tests/preload/wild_page.c daemon/plan/step_memory.c \
		$(BUILD)/obj/daemon/worker/main.o
	@mkdir -p $(@D) && $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -shared -fPIC -o $@ $(filter %.c,$^)
test-programs gpu-programs: $(BUILD)/tests/preload/wild_page.so

overload-gpu: gpu-programs $(PYTHON_READY) ## 1,024 uneven requests at once on a GPU, against the memory plan
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.overload $(OVERLOAD_FLAGS)
