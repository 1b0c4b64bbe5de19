PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	touch $@

# TransformerLens caps the version of transformers, so the benchmark has an environment of its own.
.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --no-compile -r benchmarks/requirements.txt -e .
	touch $@

demo: .venv/installed
	$(BIN)/unecho audit openai-community/gpt2 --out runs/demo
	$(BIN)/unecho retrieval HuggingFaceTB/SmolLM2-135M-Instruct --out runs/demo-retrieval

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tiny models cannot keep two threads busy, so tests run in two processes of one thread.
# Many tests start Python again, which without cached bytecode would compile torch each time.
test: lint
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup

bench: .venv/installed .venv-bench/installed
	.venv-bench/bin/python benchmarks/speed.py $(OPTIONS)
	.venv-bench/bin/python benchmarks/generation.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/commands.py

# It uses the Python at hand, which must have unecho's dependencies and a torch built for CUDA.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu_checks.py
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py
