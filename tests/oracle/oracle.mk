# What needs PyTorch, which goes in an environment of its own.
.PHONY: oracle harness test-real-widths

$(ORACLE_VENV)/quantizers: tests/oracle/record/quantizers.txt $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/pip install --quiet --no-deps --upgrade --target $@ -r $<
	rm -rf $@/tests # one of them ships a package that would hide ours

$(ORACLE_VENV)/older-peft: $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/pip install --quiet --no-deps --upgrade --target $@ peft==0.18.1

oracle: $(ORACLE_VENV)/quantizers $(ORACLE_VENV)/older-peft ## regenerate the expected values with transformers and PEFT
	$(ORACLE_VENV)/bin/python -m tests.oracle.record.generate

harness: $(PROGRAMS) $(ORACLE_VENV)/installed ## lm-evaluation-harness through lorad, against transformers and PEFT
	LORAD_BUILD=$(BUILD) $(ORACLE_VENV)/bin/python -m tests.oracle.record.harness

test-real-widths: $(if $(filter cuda,$(LORAD_TEST_DEVICE)),$(BUILD)/lorad-cuda)
test-real-widths: $(PROGRAMS) $(ORACLE_VENV)/installed ## the newer families at real widths, against PEFT
	LORAD_BUILD=$(BUILD) $(ORACLE_VENV)/bin/python -m tests.oracle.record.real_widths
