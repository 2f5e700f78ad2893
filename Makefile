PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin

.PHONY: demo test test-benchmarl test-versions lint wheel bench

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/pytest -q -n 2

test-benchmarl: .venv-benchmarl/ready
	.venv-benchmarl/bin/pytest -q -n 2

test-versions:
	$(PYTHON) scripts/test_versions.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel: .venv/ready
	rm -rf dist
	$(BIN)/python -m build --wheel
	$(BIN)/python scripts/check_install.py dist/*.whl $(TORCH)

bench: .venv/ready
	$(BIN)/python benchmarks/run.py

.venv/ready: pyproject.toml requirements/*.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -r requirements/dev.txt -e ".[all]"
	$(BIN)/python -m compileall -q src
	touch $@

.venv-benchmarl/ready: pyproject.toml requirements/*.txt
	$(PYTHON) -m venv .venv-benchmarl
	.venv-benchmarl/bin/pip install -q $(TORCH)
	.venv-benchmarl/bin/pip install -q $(TORCH) -r requirements/benchmarl.txt -e ".[onnx]"
	.venv-benchmarl/bin/pip install -q --no-deps benchmarl==1.5.2
	touch $@
