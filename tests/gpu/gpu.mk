.PHONY: sanitize-long

sanitize-long: gpu-programs $(PYTHON_READY) ## prompts of up to 65,536 tokens under compute-sanitizer, whole and sharded
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.gpu.long_prompts $(SANITIZE_FLAGS)
