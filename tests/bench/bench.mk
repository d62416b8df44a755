# The benchmarks of docs/performance.md.
.PHONY: bench bench-gpu bench-slow-load bench-catalog bench-dialects bench-perplexity

STEP_OBJECTS := $(call objects,tests/bench/steps/main.c tests/bench/steps/cost.c)
$(BUILD)/tests/bench/step: $(STEP_OBJECTS) $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)
$(BUILD)/tests/bench/step-cpu: $(STEP_OBJECTS) $(CPU_OBJECTS) $(LIBRARY)
	@$(LINK)
$(BUILD)/tests/bench/describe: $(call objects,tests/bench/steps/describe.c tests/bench/steps/cost.c) $(LIBRARY)
	@$(LINK)
$(BUILD)/tests/bench/trace.so: tests/bench/steps/trace.cu
	@mkdir -p $(@D) && $(NVCC) -std=c++17 -O2 -I. -shared -Xcompiler -fPIC -cudart none -o $@ -x c++ $< \
		-lcupti -Xlinker -rpath=$(CUDA_LIBRARY_PATH)
$(BUILD)/tests/bench/null_worker: $(BUILD)/obj/tests/bench/null_worker.o $(LIBRARY)
	@$(LINK)
$(BUILD)/tests/bench/bandwidth: $(BUILD)/obj/tests/bench/gpu/bandwidth.o
	@$(LINK_CUDA)

# One after the other, so that neither disturbs the other's times.
bench: bench-catalog ## bench-catalog, bench-gpu if there is a GPU, and bench-perplexity
	@if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) bench-gpu; else echo "No GPU, so no bench-gpu."; fi
	@$(MAKE) bench-perplexity

bench-gpu: gpu-programs $(PYTHON_READY) ## speed on a GPU, through the socket
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.gpu $(BENCH_FLAGS)

bench-slow-load: gpu-programs $(BUILD)/tests/preload/bad_disk.so $(PYTHON_READY) ## what a stalled load costs other streams, on a GPU
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.slow_load

bench-catalog: $(PROGRAMS) $(PYTHON_READY) ## what 10,000 adapters cost start-up, ls and the step; needs no GPU
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.catalog

bench-dialects: $(BUILD)/lorad $(BUILD)/tests/bench/null_worker $(PYTHON_READY) ## the daemon's share of a step with 256 streams, in each dialect; needs no GPU
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.dialects

bench-perplexity: $(PROGRAMS) $(PYTHON_READY) ## the demo model's perplexity with quantized weights, activations and KV; needs the hub
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.perplexity $(BENCH_FLAGS)
