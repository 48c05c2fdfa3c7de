# The real agent clients, in a folder of their own. They need Node.js 22 or later, with npm.
.PHONY: test-agents

test-agents: .venv/has-dev .venv-agents/has-clients
	$(BIN)/pytest -m agents tests/agents

.venv-agents/has-clients: tests/agents/requirements.txt tests/agents/package.json | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --requirement tests/agents/requirements.txt
	cp tests/agents/package.json $(@D)
	cd $(@D) && npm install --engine-strict --no-audit --no-fund --no-package-lock
	touch $@
