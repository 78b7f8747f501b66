# With a real torch_npu (the official image) everything runs on the card; without one, on the emulator.
# vllm-ascend is built only for Python 3.11 and 3.12, so a later default gives way to one of those.
SUITS := import importlib.util as u, sys; assert sys.version_info[:2] in ((3, 11), (3, 12)) or u.find_spec("torch_npu")
ifndef PYTHON
PYTHON := $(firstword $(shell for name in python3 python3.11 python3.12; do $$name -c '$(SUITS)' 2>/dev/null && echo $$name; done; echo python3))
endif
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
HAS_NPU := $(shell $(PYTHON) -c 'import importlib.util as u; s = u.find_spec("torch_npu"); print("yes" if s and "longcat_ascend" not in s.origin else "")')
DEVICE := $(if $(HAS_NPU),env PATH="$(CURDIR)/$(BIN):$$PATH",$(BIN)/longcat-ascend emulate --devices 4 --)
# Two files at once, since each emulated engine has devices of its own. Real devices cannot be shared.
PYTEST := $(DEVICE) pytest $(if $(HAS_NPU),,--numprocesses 2 --dist loadfile)
TORCH := 2.13.0
SECONDS_TO_STOP := 15
CUDA_NOTICE := pip could not get the CPU build of torch $(TORCH), so in $(SECONDS_TO_STOP) seconds it will fetch the CUDA \
build, which takes about 6 GB. To avoid that, press Ctrl-C, set PIP_EXTRA_INDEX_URL to the CPU index that PyTorch's \
installation page names, and run make again.

.PHONY: venv tools demo test test-full lint

venv: .venv/installed

.venv/installed: pyproject.toml $(wildcard requirements/*.txt)
ifeq ($(HAS_NPU),)
	@$(PYTHON) requirements/check_machine.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip show --quiet torch 2>/dev/null || $(INSTALL) torch==$(TORCH)+cpu 2>/dev/null || \
		{ echo "$(CUDA_NOTICE)"; sleep $(SECONDS_TO_STOP); $(BIN)/pip install torch==$(TORCH); }
	$(INSTALL) --no-deps --no-compile -r requirements/emulator.txt
else
	$(PYTHON) -m venv --system-site-packages .venv
endif
	$(INSTALL) --no-warn-conflicts -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/interop.txt
	$(INSTALL) --no-deps --editable .
	touch $@

# Outside CI, the tests skip by name whatever could not be fetched.
tools:
	PYTHON=$(PYTHON) deploy/install-tools.sh $(if $(CI),,|| true)

demo: venv
	$(DEVICE) longcat-ascend demo

test: venv tools
	$(PYTEST) -m "not full" $(TESTS)

test-full: venv tools
	$(PYTEST) $(TESTS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
