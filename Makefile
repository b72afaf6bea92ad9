# make demo      install, and run the main job on examples/model.ckpt
# make test      run the quick tests, with real PyTorch
# make test-all  run those and all the others
# make dist      build the manylinux wheels, the static commands and the sdist into dist
# make docs      build the manual and the API reference into build/site
#
# CONTRIBUTING.md describes these and the other targets. All of them make and reuse .venv. PYTHON=/path/to/python uses
# that environment instead.

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

# Packages are installed without bytecode. If Python could not keep what it compiles, each import of PyTorch would
# take several times as long.
unexport PYTHONDONTWRITEBYTECODE

ifdef PYTHON
  WHEEL_BUILD := build/wheel-$(firstword $(shell command -v "$(PYTHON)" | cksum))
else
  PYTHON := .venv/bin/python
  VENV := .venv/bin/pip
  WHEEL_BUILD := build/wheel
endif

# A prefix that finds `ferry`, and CMake if it came from PyPI.
IN_ENV = PATH="$$("$(PYTHON)" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH"

# LibTorch as PyTorch's wheel has it. Importing torch to ask would take seconds.
TORCH_DIR = $$("$(PYTHON)" -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')/share/cmake/Torch

CXX_FILES = $(shell find include src cli python sim libtorch tests examples bench fuzz -name '*.h' -o -name '*.cpp')
# From version 22 on, clang-tidy skips system headers, which makes it three times as fast here.
RUN_CLANG_TIDY ?= run-clang-tidy-22
SANITIZE := -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Plain CMake on the distribution's packages. A folder compiles as one unit, which parses each header once.
CONFIGURE_CHECK = cmake -S . -G Ninja --log-level=WARNING -DFERRY_BUILD_TESTS=ON -DCMAKE_UNITY_BUILD=ON
CONFIGURE_SANITIZED = $(CONFIGURE_CHECK) -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=Debug \
  -DCMAKE_CXX_FLAGS_DEBUG=-g1 -DCMAKE_COMPILE_WARNING_AS_ERROR=ON

# $(call install_wheel,ON|OFF[,pip options[,ON]]), with or without the C++ tests: both use one build of the core.
# A last ON chooses the portable src/os.
in_place = --disable-pip-version-check --no-build-isolation --no-deps --config-settings=build-dir=$(WHEEL_BUILD) \
  --config-settings=cmake.define.FERRY_BUILD_TESTS=$(1) --config-settings=cmake.define.FERRY_PORTABLE_OS=$(or $(3),OFF) $(2)
install_wheel = $(IN_ENV) "$(PYTHON)" -m pip install $(in_place) .
build_wheel = rm -rf build/dist; $(IN_ENV) "$(PYTHON)" -m pip wheel --quiet $(in_place) --wheel-dir build/dist .

# A host may have no zlib to link but the one from PyPI that the wheel was built with.
SAME_ZLIB = $$(sed -nE 's/^ZLIB_(INCLUDE_DIR|LIBRARY_RELEASE):/-D&/p' $(WHEEL_BUILD)/CMakeCache.txt)
WITH_LIBTORCH = --config-settings=cmake.define.Torch_DIR="$(TORCH_DIR)"
# The other fault tests are about the parsers and URLs, so the portable build would tell nothing new.
ON_PORTABLE_BUILD = $(patsubst %,tests/faults/test_%.py,concurrency dry_run os_layer signals_and_forks) \
  $(if $(BRIEF),,tests/faults/test_readers.py tests/faults/test_writers.py) tests/cli/test_writing.py
# The LibTorch layer writes through the engine's code, and takes longest to start for each step of these.
BRIEF_REST = not (LibTorch and (a_rival_that_writes or a_failing_system_call or a_source_that_shrinks))
WHEELS ?= build/gpu-wheels
ON_ONE_GPU = map_location or larger_than
QUICK = $(shell grep -v '^\#' tests/quick.txt)
# GoogleTest is the one thing that the tests need and PyPI lacks.
HAS_GOOGLETEST = $(shell { test -n "$$GTest_ROOT" || $(CXX) -E -x c++ -include gmock/gmock.h /dev/null; } \
  >/dev/null 2>&1 && echo ON || echo OFF)
GET_GOOGLETEST = The C++ tests need GoogleTest: install libgtest-dev and libgmock-dev, or set GTest_ROOT to its prefix.
# $(call needs,PROGRAM,WHAT TO INSTALL)
needs = @command -v $(1) >/dev/null || { echo 'make $@ needs $(1). Install $(2).' >&2; exit 1; }
IN_PARALLEL = --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

.PHONY: demo demo-libtorch install install-with-libtorch
.PHONY: test test-all test-native test-rest test-devices test-portable test-gpu gpu-wheels test-conda
.PHONY: lint lint-format lint-cpp lint-python format sanitize fuzz bench stub picture docs clean
.PHONY: deps-build deps-test deps-lint deps-bench deps-docs googletest
.NOTPARALLEL:

demo: install
	@mkdir -p build
	@$(IN_ENV); set -ex; \
	ferry devices examples/model.ckpt; \
	ferry edit examples/model.ckpt --map cuda:3=cuda:0 --drop 'state_dict/*_image' -o build/deploy.ckpt; \
	ferry devices build/deploy.ckpt

demo-libtorch: deps-build deps-test
	@$(call install_wheel,OFF,$(WITH_LIBTORCH))
	@$(IN_ENV); set -ex; \
	cmake --install $(WHEEL_BUILD) --component development --prefix build/prefix >/dev/null; \
	cmake -S examples/libtorch -B $(WHEEL_BUILD)/demo -G Ninja --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH="$(CURDIR)/build/prefix;$(TORCH_DIR)/../../.." $(SAME_ZLIB); \
	cmake --build $(WHEEL_BUILD)/demo; \
	ferry devices examples/model.ckpt; \
	$(WHEEL_BUILD)/demo/fine_tune examples/model.ckpt build/fine_tuned.ckpt

install: deps-build
	@$(call install_wheel,OFF)

stub: install deps-lint
	"$(PYTHON)" scripts/write_stub.py
	"$(PYTHON)" -m ruff check --fix-only python/tensorferry/_core.pyi
	"$(PYTHON)" -m ruff format python/tensorferry/_core.pyi

picture: install deps-test
	@$(IN_ENV) PYTHONPATH=tests "$(PYTHON)" -m support.readme_picture

# The site is made from the sources alone, so nothing is compiled. Every warning is an error.
docs: deps-docs
	$(call needs,doxygen,Doxygen)
	@rm -rf build/site build/docs && mkdir -p build/docs
	doxygen docs/site/Doxyfile
	"$(PYTHON)" -m sphinx --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/docs/doctrees . build/site
	"$(PYTHON)" tests/release/check_site.py build/site
	@echo 'Open build/site/index.html in a browser.'

test: deps-build deps-test
	@$(call install_wheel,$(HAS_GOOGLETEST))
	@$(IN_ENV) ctest --test-dir $(WHEEL_BUILD) --output-on-failure --tests-regex '^unit$$' \
	  --no-tests=$(if $(filter ON,$(HAS_GOOGLETEST)),error,ignore)
ifdef ARGS
	@$(IN_ENV) "$(PYTHON)" -m pytest $(ARGS)
else
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) $(QUICK)
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) --dist load tests/devices/test_to.py -m "not gpu"
endif
	@test $(HAS_GOOGLETEST) = ON || echo 'Some tests were left out. $(GET_GOOGLETEST)'

# With BRIEF=1, as in CI, a second kind of device, build or system repeats only the tests that it is likeliest to fail.
test-all: test test-native test-installs test-arm test-windows compile-macos
test-native: test-rest test-devices test-portable

test-rest test-devices test-portable test-gpu: export FERRY_LIBTORCH_TESTS = $(CURDIR)/$(WHEEL_BUILD)/ferry_torch_tests
install-with-libtorch: googletest deps-build deps-test
	@$(call install_wheel,ON,$(WITH_LIBTORCH))

test-rest: install-with-libtorch
	@$(IN_ENV) ctest --test-dir $(WHEEL_BUILD) --output-on-failure --parallel $(JOBS)
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) $(addprefix --ignore=,$(QUICK)) $(if $(BRIEF),-k '$(BRIEF_REST)')
	@command -v "$${FERRY_CHROMIUM:-chromium}" >/dev/null || \
	  echo 'The HTML page was not tested in a browser. Install chromium, or name one in FERRY_CHROMIUM.'

test-devices: install-with-libtorch
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) tests/devices -m "not gpu$(if $(BRIEF), and not also_on_cuda)"
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) tests/devices -m gpu --ferry-gpus 4
	@$(IN_ENV) "$(PYTHON)" -m pytest tests/devices/test_load_save.py -m gpu --ferry-gpus 1 -k '$(ON_ONE_GPU)'

# Run this where there is a network, with a Python of the GPU host's version, and carry the folder there.
gpu-wheels: | $(VENV)
	"$(PYTHON)" -m pip download --no-deps --only-binary=:all: -r tests/devices/wheels.txt --dest "$(WHEELS)"

test-gpu: export FERRY_OFFLINE = 1
test-gpu: | $(VENV)
	@"$(PYTHON)" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU.")'
	"$(PYTHON)" -m pip install --quiet --no-index --no-deps --find-links "$(WHEELS)" -r tests/devices/wheels.txt
	@$(call install_wheel,OFF,--no-index $(WITH_LIBTORCH))
	@$(IN_ENV) cmake --build $(WHEEL_BUILD) --target ferry_cuda_test
	@$(IN_ENV) "$(PYTHON)" -m pytest tests/devices -m gpu -q -rsf $(ARGS); status=$$?; \
	$(IN_ENV) "$(PYTHON)" bench/run.py --suite cuda --rounds 3 && exit $$status

test-conda: CONDA := $(CURDIR)/build/conda
test-conda: deps-build
	test -d $(CONDA) || micromamba create -y -q -p $(CONDA) -c conda-forge pytorch-cpu numpy pip \
	  python=$$("$(PYTHON)" -c 'import sysconfig; print(sysconfig.get_python_version())')
	@$(call build_wheel,OFF)
	$(CONDA)/bin/python -m pip install --quiet pytest hypothesis pyyaml safetensors
	$(CONDA)/bin/python -m pip install --quiet --force-reinstall build/dist/*.whl
	PATH="$(CONDA)/bin:$$PATH" python -m pytest -m gpu --ferry-gpus 4 -k 'not lightning and not libtorch' \
	  $(patsubst %,tests/devices/test_%.py,cuda cuda_refusals sim sim_races sim_rules)
	PATH="$(CONDA)/bin:$$PATH" python -m pytest tests/run/test_programs.py -k '2018 or today or torchrun'

# It shares the build folder of `make test`, so only src/os is compiled again. Pass or fail, it ends by
# installing the usual build.
test-portable: export FERRY_PORTABLE_OS = 1
test-portable: googletest deps-build deps-test
	@$(call install_wheel,ON,$(WITH_LIBTORCH),ON) && \
	$(IN_ENV) ctest --test-dir $(WHEEL_BUILD) --output-on-failure --no-tests=error --tests-regex '^unit$$' && \
	$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) $(ON_PORTABLE_BUILD) $(if $(BRIEF),-k 'not more_records'); \
	status=$$?; $(call install_wheel,ON,$(WITH_LIBTORCH)) && exit $$status

lint: lint-format lint-python lint-cpp lint-ports lint-workflows

# The pre-commit hooks are the only place that checks the layout. Files that git does not track yet count too.
lint-format: deps-lint
	@git rev-parse --git-dir >/dev/null
	git ls-files -z --cached --others --exclude-standard | xargs -0 "$(PYTHON)" -m pre_commit run --files

# The second run finds any use of a name that Python lacks on Windows. Leaving out other packages makes it quick.
lint-python: deps-lint deps-test deps-docs
	"$(PYTHON)" -m mypy
	"$(PYTHON)" -m mypy --platform win32 --config-file= --no-site-packages --ignore-missing-imports \
	  --disable-error-code operator --disable-error-code return-value --cache-dir build/mypy-windows python

lint-cpp: googletest deps-build deps-test
	$(CONFIGURE_CHECK) -B build/tidy -DCMAKE_BUILD_TYPE=Debug -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
	  -DTorch_DIR="$(TORCH_DIR)" -DFERRY_BUILD_PYTHON=ON -DFERRY_BUILD_FUZZER=ON \
	  -DPython_EXECUTABLE="$$("$(PYTHON)" -c 'import sys; print(sys.executable)')"
	$(RUN_CLANG_TIDY) -p build/tidy -j $(JOBS) -quiet '^(?!.*nanobind)'

format: deps-lint
	@clang-format -i $(CXX_FILES)
	"$(PYTHON)" -m ruff check --fix-only
	"$(PYTHON)" -m ruff format

# Optimising under the sanitizers takes five times as long as compiling, and pays only in a long run of the fuzzer.
sanitize: googletest
	$(CONFIGURE_SANITIZED) -B build/sanitize -DCMAKE_CXX_FLAGS="-O0 $(SANITIZE)" -DFERRY_BUILD_FUZZER=ON
	cmake --build build/sanitize
	ctest --test-dir build/sanitize --output-on-failure --parallel $(JOBS)
	python3 fuzz/drive.py build/sanitize/ferry_fuzz
	$(CONFIGURE_SANITIZED) -B build/threads -DCMAKE_CXX_FLAGS=-fsanitize=thread
	cmake --build build/threads --target ferry_tests
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/threads/ferry_tests --gtest_brief=1

fuzz: googletest
	$(CONFIGURE_SANITIZED) -B build/fuzzer -DCMAKE_CXX_FLAGS="-O1 $(SANITIZE)" -DFERRY_BUILD_FUZZER=ON
	cmake --build build/fuzzer --target ferry_fuzz
	python3 fuzz/drive.py build/fuzzer/ferry_fuzz --seconds 600 $(ARGS)

bench: deps-build deps-test deps-bench
	@$(call install_wheel,OFF,$(WITH_LIBTORCH))
	@$(IN_ENV) cmake --build $(WHEEL_BUILD) --target time_load
	@$(IN_ENV) FERRY_TIME_LOAD=$(WHEEL_BUILD)/time_load "$(PYTHON)" bench/run.py $(ARGS)

clean:
	rm -rf build

deps-build deps-test deps-lint deps-bench deps-docs: deps-%: | $(VENV)
	"$(PYTHON)" scripts/pip_install.py $*

googletest:
	@test $(HAS_GOOGLETEST) = ON || { echo '$(GET_GOOGLETEST)' >&2; exit 1; }

.venv/bin/pip:
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "python3 is older than 3.11: pass PYTHON=")'
	python3 -m venv .venv

include dist.mk
