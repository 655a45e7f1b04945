PYTHON ?= python3
export PYTHON
export UV := $(CURDIR)/.venvs/uv/bin/uv
# Without bytecode, every process that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# Where the CPU build of torch comes from: pip's own wheel folder if one is set, or else PyTorch's index.
export CPU_TORCH := $(if $(PIP_FIND_LINKS),--find-links $(PIP_FIND_LINKS),--torch-backend cpu) torch==2.13.0

BIN := .venv/bin
REAL := $(patsubst tests/real/install/%.sh,.venvs/%/.ready,$(wildcard tests/real/install/*.sh))

.PHONY: demo demo-eval test lint test-real test-gpu clean

demo: .venv/.ready .venvs/transformers/.ready
	$(BIN)/python demo/answers.py

demo-eval: .venv/.ready .venvs/transformers/.ready
	$(BIN)/python demo/two_nights.py

test: lint
	$(BIN)/pytest -q -n 4 --dist worksteal --ignore tests/real

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	AIRFLOW_HOME=$(CURDIR)/.venv/airflow $(BIN)/python tests/check_imports.py

test-real: .venv/.ready $(REAL)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist loadscope --no-loadscope-reorder --durations 25 tests/real

# It installs nothing, since it is for a machine without a network.
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu $(if $(VENV),--venv $(VENV)) $(if $(ON_CPU),--on-cpu)

clean:
	rm -rf .venv .venvs .demo

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install -q uv

.venv/.ready: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv
	$(UV) pip install -q -p .venv -e '.[s3,gcs,azure,sql,documents,audio,delta,iceberg,grpc,kubernetes,ssh,evals,harness,math]' --group dev
	touch $@

# Each real engine or service is installed in a folder of its own, which its script is given.
.venvs/%/.ready: tests/real/install/%.sh | $(UV)
	sh -eu $< $(CURDIR)/.venvs/$*
	mkdir -p $(@D) && touch $@
