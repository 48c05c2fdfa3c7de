# The tests against the real ray.serve.llm. They need an environment of their own, of about 2 GB.
# TORCH may name a CPU build: PyPI's default for Linux brings several GB of CUDA.
TORCH ?= torch==2.13.0

.PHONY: test-llm

test-llm: .venv-llm/has-llm
	$(<D)/bin/pytest -m llm tests/llm

.venv-llm/has-llm: pyproject.toml tests/llm/requirements.txt | $(BIN)/uv
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --editable . -r tests/llm/requirements.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --no-deps vllm==0.34.0
	touch $@
