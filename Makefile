UV := $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
BIN := $(CURDIR)/.venv/bin
INSTALL_STAMP := .venv/installed
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo docs test test-fast lint

install: $(INSTALL_STAMP)

# pip runs outside the checkout, where a version manager does not require the interpreter of .python-version.
$(CURDIR)/.uv/bin/uv:
	cd / && python3 -m pip install --quiet --target "$(CURDIR)/.uv" uv

# uv selects the interpreter of .python-version, and downloads it if it is missing.
# Compiling bytecode here keeps RecBole's SyntaxWarnings out of the first command's output.
$(INSTALL_STAMP): setup.py requirements-serving.txt constraints.txt .python-version | $(UV)
	"$(UV)" venv --quiet --seed --clear .venv
	"$(UV)" pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m recbole_stgcan.warm_up
	touch $@

demo: $(INSTALL_STAMP)
	$(BIN)/python run.py --model=STGCAN --dataset=demo

docs: $(INSTALL_STAMP)
	$(BIN)/python docs/write_reference.py
	$(BIN)/python benchmarks/write_docs.py

test: $(INSTALL_STAMP)
	$(PYTEST)

test-fast: $(INSTALL_STAMP)
	$(PYTEST) -m "not slow"

# mypy and import-linter read the package as it is installed, with dataset_prep/ inside it.
lint: $(INSTALL_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python benchmarks/check_defaults.py
	$(BIN)/python docs/write_reference.py --check
	stage=$$(mktemp -d) && trap 'rm -r $$stage' EXIT \
	&& cp -r recbole_stgcan run.py pyproject.toml $$stage && cp -r dataset_prep $$stage/recbole_stgcan \
	&& cd $$stage && rm recbole_stgcan/dataset_prep.py \
	&& $(BIN)/mypy --cache-dir $(CURDIR)/.mypy_cache recbole_stgcan run.py && $(BIN)/lint-imports --no-cache
