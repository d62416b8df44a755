# The frameworks have an environment of their own, so that their pins don't bind the other tests.
.PHONY: test-clients
CLIENTS_VENV ?= $(BUILD)/clients-venv

$(CLIENTS_VENV)/installed: tests/clients/requirements.txt | $(BUILD)/installed/test
	test -x $(@D)/bin/pip || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $< && touch $@

test-clients: $(PROGRAMS) $(CLIENTS_VENV)/installed ## the OpenAI Agents SDK and LiteLLM against lorad
	LORAD_BUILD=$(BUILD) $(CLIENTS_VENV)/bin/python -m pytest -q tests/clients
