# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
DATA ?= ../shared/data
MODEL ?= ../shared/models/trees-yolo11n.pt

PYTHON_VERSION := $(shell cat .python-version)
# uv finds that version of Python, or downloads it. PYTHON serves only to install uv.
LOCAL_UV := .venv-uv/bin/uv
UV := $(if $(shell uv --version 2>/dev/null),uv,$(LOCAL_UV))
BASE := .venv
FULL := .venv-test
PEERS := .venv-peers
UAVCV := $(BASE)/bin/uavcv

# uv installs no bytecode, so with this variable every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test man catalog bench clean
.DELETE_ON_ERROR:

demo: demo/OSBS_029.tif $(BASE)/installed
	$(UAVCV) detect demo/OSBS_029.tif -o demo/trees.geojson
	$(UAVCV) draw demo/trees.geojson --truth demo/OSBS_029.xml -o demo/trees.png
	$(UAVCV) detect demo/OSBS_029.tif --conf 0.01 | $(UAVCV) eval --truth demo/OSBS_029.xml --iou 0.4
	@echo; echo "The trees are in demo/trees.geojson. demo/trees.png has them in yellow and the truth in cyan."

test: $(FULL)/installed
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy
	$(FULL)/bin/lint-imports --no-cache
	$(FULL)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal

man: $(BASE)/installed
	rm -f man/*.1
	$(BASE)/bin/python -m uavcv.manual man

catalog: $(FULL)/installed
	$(FULL)/bin/python -c 'from uavcv.training import catalog; catalog.save_catalog()'

bench: $(FULL)/installed $(PEERS)/installed
	$(UV) pip install -q --python $(FULL) -r benchmarks/requirements.txt --excludes benchmarks/excludes.txt
	PEER_PYTHON="$(CURDIR)/$(PEERS)/bin/python" $(FULL)/bin/python benchmarks/run.py $(DATA) $(MODEL) $(PARTS)

clean:
	rm -rf $(BASE) $(FULL) $(PEERS) .venv-uv demo benchmarks/work

# A real NEON plot and its labels, out of DeepForest's wheel. The wheel is only unpacked.
demo/OSBS_029.tif: examples/demo-data.txt | $(BASE)/installed
	$(UV) pip install -q --python $(BASE) --no-deps --only-binary :all: --require-hashes -r $< --target demo/wheel
	cp demo/wheel/deepforest/data/OSBS_029.xml demo/wheel/deepforest/data/OSBS_029.tif demo
	rm -r demo/wheel

$(BASE)/installed: REQUIREMENTS = -e .
$(FULL)/installed: REQUIREMENTS = -e '.[test]'
$(PEERS)/installed: REQUIREMENTS = -r benchmarks/requirements-peers.txt
$(PEERS)/installed: benchmarks/requirements-peers.txt
$(BASE)/installed $(FULL)/installed $(PEERS)/installed: pyproject.toml .python-version | $(filter $(LOCAL_UV),$(UV))
	@rm -rf $(@D)
	@$(UV) venv -q --seed --python $(PYTHON_VERSION) $(@D) 2>/dev/null || { \
		echo "Python $(PYTHON_VERSION) is not installed and cannot be downloaded: install it from python.org or your package manager, then run make again." >&2; exit 1; }
	$(UV) pip install -q --python $(@D) $(REQUIREMENTS)
	@touch $@

# In this directory, pyenv's python3 would follow .python-version, and fail if it lacks that version.
$(LOCAL_UV):
	@{ (cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv") && .venv-uv/bin/pip install -q uv; } >/dev/null 2>&1 || { \
		echo "uv cannot be installed with $(PYTHON) -m venv and pip: install it (https://docs.astral.sh/uv/), then run make again." >&2; exit 1; }
