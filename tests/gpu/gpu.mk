# The tests that need a GPU.
.PHONY: gpu-programs cuda-compiles test-gpu test-gpu-portable sanitize-long

# `make lint` only has to know that the worker compiles and links. Unoptimized, where nvcc offers
# that, it takes about half the time, and says of every wgmma that it will be slow. CUDA's headers
# cost each file seconds, so a folder's files are compiled as one: their names must not clash.
CUDA_FOLDERS := $(sort $(dir $(call below,kernels/cuda,*.cu)))
$(BUILD)/obj/unoptimized/%/all.cu: %/.
	@mkdir -p $(@D) && printf '#include "%s"\n' $*/*.cu >$@
$(BUILD)/obj/unoptimized/%.o: $(BUILD)/obj/unoptimized/%.cu | $(BUILD)/installed/build
	@$(COMPILE_CUDA) $(if $(findstring Ofast-compile,$(shell $(NVCC) --help)),--Ofast-compile=max) \
		>$@.log 2>&1 || { cat $@.log; false; }
$(BUILD)/tests/gpu/unoptimized-worker: $(BUILD)/obj/daemon/worker/main.o \
		$(CUDA_FOLDERS:%=$(BUILD)/obj/unoptimized/%all.o) $(LIBRARY)
	@$(LINK_CUDA)
cuda-compiles: $(addprefix $(BUILD)/tests/,gpu/unoptimized-worker bench/bandwidth bench/null_worker)

$(BUILD)/tests/drivers/kernels-cuda: $(KERNEL_DRIVER) $(CUDA_OBJECTS) $(LIBRARY)
	@$(LINK_CUDA)

gpu-programs: $(PROGRAMS) $(addprefix $(BUILD)/,lorad-cuda tests/drivers/kernels-cpu \
	tests/drivers/kernels-cuda tests/drivers/formats tests/bench/step tests/bench/describe \
	tests/bench/bandwidth tests/bench/null_worker)

# `make -o gpu-programs test-gpu` runs programs that were built on another machine.
GPU_TESTS := tests/e2e/api/test_sampling.py $(patsubst %,tests/e2e/engine/test_%.py,answers \
	adapter_features heads recovery speculation shards replicas quantized mixtures architectures qwen3_5 \
	fused cache_groups fp8_kv) tests/gpu
test-gpu: export LORAD_TEST_DEVICE := cuda
test-gpu: gpu-programs $(PYTHON_READY) ## answers, kernels against their CPU twins, and compute-sanitizer
	$(call pytest,$(BUILD),gpu,-n 16 --dist loadgroup -m 'not hub' $(GPU_TESTS))
	$(call summary,gpu)

# Ampere's PTX, as machine code for Hopper, takes every branch that other cards do.
test-gpu-portable: export LORAD_TEST_PORTABLE := 1
test-gpu-portable: ## the same on a Hopper GPU, with the kernels of the other cards
	@$(MAKE) BUILD=$(BUILD)/portable CUDA_ARCHITECTURES=-gencode=arch=compute_80,code=sm_90 test-gpu

sanitize-long: gpu-programs $(PYTHON_READY) ## prompts of up to 65,536 tokens under compute-sanitizer, whole and sharded
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.gpu.long_prompts $(SANITIZE_FLAGS)
