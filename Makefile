PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint format gpu pins benchmark

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

run: install
	$(BIN)/calibserve serve

# The two workers share the cores, so idle threads must sleep rather than spin.
test: install
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy needs the three folders under one named calibserve, as they are once installed.
lint: install
	$(BIN)/ruff check --output-format concise
	$(BIN)/ruff format --check
	mkdir -p build/typed/calibserve
	for folder in calibrators models service; do ln -sfn ../../../$$folder build/typed/calibserve/$$folder; done
	$(BIN)/mypy -p calibserve

format: install
	$(BIN)/ruff check --fix --exit-zero --silent
	$(BIN)/ruff format

gpu: install
	$(BIN)/python -c 'import torch; torch.zeros(1, device="cuda")'
	$(BIN)/pytest tests/gpu
	$(BIN)/python benchmarks/gpu.py

pins: install
	$(BIN)/python deploy/pins.py > deploy/requirements.txt

# The peers are not our dependencies, so they get an environment of their own.
.venv-peers/.installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -e . -r benchmarks/peers.txt
	touch $@

benchmark: $(addprefix benchmark-,sampler precision monte_carlo fitting calibration serving overload interfaces quality novelty gate drift audit)

benchmark-%: .venv-peers/.installed
	.venv-peers/bin/python benchmarks/$*.py
