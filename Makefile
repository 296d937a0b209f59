PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRAINERS := .venv-trainers
CLIENTS := .venv-clients
FITTED := build/forecasts

# Modules are compiled as they are first used, and only once: the tests start thousands of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-trainers test-slurm record-slurm test-machines pytest lint docs bench bench-serving forecasts results constraints

demo: $(VENV)/installed
	$(BIN)/mlsched demo

test: $(VENV)/installed
	$(MAKE) --no-print-directory -j 2 lint pytest

test-trainers: $(VENV)/installed $(TRAINERS)/installed
	$(BIN)/pytest -n 2 --dist worksteal tests/trainers

test-slurm: $(VENV)/installed $(CLIENTS)/installed
	$(BIN)/pytest -n 4 --dist worksteal tests/slurm

# Needs root, and Debian's slurm-wlm, slurmdbd and mariadb-server. CASES may be parts of names.
record-slurm: $(VENV)/installed
	$(BIN)/python -m tests.slurm.record $(CASES)

# Needs root, QEMU and mmdebstrap. SCENARIOS may name a file or a test.
SCENARIOS ?= tests/machines
test-machines: $(VENV)/installed
	$(BIN)/pytest -v -s $(SCENARIOS)

pytest: $(VENV)/installed
	$(BIN)/pytest -n 4 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=examples:benchmarks $(BIN)/mypy --explicit-package-bases examples/[a-z]*.py benchmarks/*.py
	$(BIN)/mypy benchmarks/peers docs/generate.py
	MYPYPATH=benchmarks $(BIN)/mypy benchmarks/serving_peers
	$(BIN)/lint-imports

# Rewrites the reference pages that come from declarations in the code.
docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

bench: $(VENV)/installed $(TRAINERS)/installed
	$(BIN)/python benchmarks/peers/measure.py hyperqueue celery slurm mlsched
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/slurm_commands.py
	$(BIN)/python benchmarks/flood.py
	$(BIN)/python benchmarks/takeover.py
	$(BIN)/python benchmarks/chaos.py
	$(BIN)/python benchmarks/halving.py
	$(BIN)/python benchmarks/trainers.py
	$(BIN)/python benchmarks/dashboard.py
	$(BIN)/python benchmarks/pairs.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/serving_planned.py
	$(BIN)/python benchmarks/estimates.py
	$(BIN)/python benchmarks/plans.py
	$(BIN)/python benchmarks/merging.py
	$(BIN)/python benchmarks/plan_live.py
	$(BIN)/python benchmarks/plan_hub.py

# An hour. Some peers listen on every address or call home, so it runs in a network of its own.
bench-serving: $(VENV)/installed .venv-peers/installed .venv-mlserver/installed
	PYTHONPATH=benchmarks $(BIN)/python benchmarks/serving_peers/workloads.py
	PYTHONPATH=benchmarks HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false \
	  unshare -rn sh -c 'ip link set lo up && $(BIN)/python benchmarks/serving_peers/measure.py $(MODELS)'

# The stop rules' networks, and for judging them, one without each source of real curves.
forecasts: $(FITTED)/runs.done $(FITTED)/sweeps.done

$(FITTED)/%.done: $(VENV)/installed
	$(BIN)/python -m mlsched.learn.forecasts $* $(MLSCHED_REFERENCE_DATA)/curves $(FITTED)
	touch $@

results: $(VENV)/installed forecasts
	$(BIN)/python benchmarks/philly.py
	$(BIN)/python benchmarks/agreement.py
	$(BIN)/python benchmarks/stop_rules.py $(FITTED) --plot docs/benchmarks/stop-rules.png
	$(BIN)/python benchmarks/sizing.py
	$(BIN)/python benchmarks/adaptation.py
	$(BIN)/python benchmarks/comparison.py
	$(BIN)/python benchmarks/loss.py
	$(BIN)/python benchmarks/fair_share.py
	$(BIN)/python benchmarks/learned.py
	$(BIN)/python benchmarks/placements.py
	$(BIN)/python benchmarks/simulator.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[all,dev]'
	touch $@

# Like a user's environment, it has the frameworks and no mlsched.
$(TRAINERS)/installed: tests/trainers/requirements.txt
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet --no-compile -r $<
	touch $@

$(CLIENTS)/installed: tests/slurm/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile -r $<
	touch $@

# MLServer is apart because of its pins, and its workers fail under a later uvloop.
.venv-peers/installed: PEERS = nvidia-pytriton==0.7.0 litserve==0.2.19 mosec==0.9.8 'ray[serve]==2.61.0'
.venv-mlserver/installed: PEERS = mlserver==1.7.0 'uvloop<0.22'
.venv-peers/installed .venv-mlserver/installed: benchmarks/serving_peers/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $< $(PEERS)
	touch $@

# Records what is installed now. To move a pin, upgrade the package in the environment first.
constraints:
	{ echo '# Pinned for development and CI. Written by `make constraints`.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt
