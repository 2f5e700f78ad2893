PYTHON ?= python3
TORCH = torch==2.13.0
# pip installs torch, so that its settings choose the build. uv is quicker for all the rest.
UV = uv==0.14.0
BIN = .venv/bin
BENCHMARL = .venv-benchmarl/bin
# The workers would otherwise compete for the same cores.
ONE_THREAD = OMP_NUM_THREADS=1
# The tests whose results depend on the version of TorchRL or tensordict.
TORCHRL_TESTS = callbacks members resolve torchinfo_hook test_examples.py test_released.py \
	test_zoo.py integrations/test_benchmarl.py integrations/test_envs.py integrations/test_vmas.py \
	health/test_compare.py health/test_watch.py isolate trace/test_inputs.py \
	trace/test_training.py checkpoint/test_formats.py checkpoint/test_agents.py \
	checkpoint/test_models.py export/test_agent.py export/test_memory.py export/test_transforms.py

.PHONY: demo test test-benchmarl test-versions lint docs wheel bench

demo: .venv/package
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(ONE_THREAD) $(BIN)/pytest -q -n 2

test-benchmarl: .venv-benchmarl/ready
	$(ONE_THREAD) $(BENCHMARL)/pytest -q -n 2 $(addprefix tests/,$(TORCHRL_TESTS))

test-versions:
	$(PYTHON) scripts/test_versions.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/ready
	$(BIN)/sphinx-build -q -E -W --keep-going docs site

wheel: .venv/ready
	rm -rf dist
	$(BIN)/python -m build --wheel
	$(BIN)/python scripts/check_install.py dist/*.whl $(TORCH)

bench: .venv/ready
	$(BIN)/python benchmarks/run.py

.venv/package: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -c requirements/pins.txt -e .
	touch $@

.venv/ready: .venv/package requirements/*.txt
	$(BIN)/pip install -q $(UV)
	$(BIN)/python -m uv pip install -q $(TORCH) -r requirements/dev.txt -e ".[all]"
	$(BIN)/python -m compileall -q src
	touch $@

.venv-benchmarl/ready: pyproject.toml requirements/*.txt
	$(PYTHON) -m venv .venv-benchmarl
	$(BENCHMARL)/pip install -q $(TORCH) $(UV)
	$(BENCHMARL)/python -m uv pip install -q $(TORCH) -r requirements/benchmarl.txt -e ".[onnx]"
	$(BENCHMARL)/python -m uv pip install -q --no-deps benchmarl==1.5.2
	touch $@
