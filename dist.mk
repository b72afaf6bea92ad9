# The builds for other hosts, and their tests. The Makefile includes this. They run on Linux on x86-64, and take their
# compilers from conda-forge, with micromamba.

TOOLS := $(CURDIR)/build/tools
TOOLS_SITE := $(TOOLS)/conda/lib/python3.12/site-packages
# CI passes a lower level, to test the toolchains and the systems in less time.
OPTIMIZE ?= -O3
GOOGLETEST_SOURCE ?= /usr/src/googletest
VERSION := $(shell sed -nE 's/^project.tensorferry VERSION ([0-9.]+).*/\1/p' CMakeLists.txt)

# The two wheels and the static command for x86-64 are built from the unpacked sdist, which shows that it is complete.
# They compile it with the same flags, so ccache makes one compilation serve all three.
SDIST := build/cross/sdist
CROSS_SOURCE = .
WITH_CCACHE = -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
WITH_TOOLS = PATH="$(TOOLS)/conda/bin:$$PATH" CCACHE_DIR="$(TOOLS)/ccache" CCACHE_BASEDIR="$(CURDIR)" \
  PIP_ROOT_USER_ACTION=ignore
CROSS_OPTIONS = -DCMAKE_UNITY_BUILD=ON -DFERRY_OPTIMIZE=$(OPTIMIZE)
toolchain = -DCMAKE_TOOLCHAIN_FILE=$(CURDIR)/cmake/toolchains/$(1).cmake
# $(call cross_build,FOLDER,TOOLCHAIN,CMAKE OPTIONS[,TARGETS]) builds the command in build/cross/FOLDER.
cross_build = $(WITH_TOOLS) cmake -S $(CROSS_SOURCE) -B build/cross/$(1) -G Ninja --log-level=WARNING \
  $(call toolchain,$(2)) $(CROSS_OPTIONS) -DFERRY_PYPI_PREFIX="$(TOOLS_SITE);$(TOOLS)/zlib-$(1)" $(3) && \
  $(WITH_TOOLS) cmake --build build/cross/$(1) --target ferry $(4)
# $(call manylinux_wheel,ENVIRONMENT) builds for the Python in build/tools/ENVIRONMENT.
manylinux_wheel = $(WITH_TOOLS) PYTHONPATH="$(TOOLS_SITE)" CMAKE_GENERATOR=Ninja \
  CMAKE_ARGS="$(call toolchain,linux) -DFERRY_PROCESSOR=x86_64 $(CROSS_OPTIONS) $(WITH_CCACHE) \
  -DFERRY_PYPI_PREFIX=$(TOOLS_SITE)" "$(TOOLS)/$(1)/bin/python" -m pip wheel --quiet --no-build-isolation --no-deps \
  --config-settings=build-dir="$(CURDIR)/build/cross/$(1)" --wheel-dir build/cross/wheels ./$(SDIST)
static_linux = $(call cross_build,$(1),linux,-DFERRY_PROCESSOR=$(1) -DFERRY_STATIC=ON $(2),$(3)) && mkdir -p dist && \
  $(WITH_TOOLS) $(1)-conda-linux-gnu-strip -o dist/ferry-$(VERSION)-linux-$(1) build/cross/$(1)/ferry
BRIEF_COMMAND_TESTS = $(patsubst %,tests/cli/test_%.py,cast check damaged diff edit formats statistics variety verify)
# $(call command_tests,FOLDER,MARKERS[,MORE TESTS]) runs the command's tests on tests/cross/FOLDER/ferry.
command_tests = $(IN_ENV); PATH="$(CURDIR)/tests/cross/$(1):$$PATH" "$(PYTHON)" -m pytest $(IN_PARALLEL) \
  --hypothesis-profile emulated -m '$(2)' $(or $(ARGS),$(if $(BRIEF),$(BRIEF_COMMAND_TESTS),tests/cli) $(3))

.PHONY: dist dist-source dist-wheels dist-x86_64 dist-aarch64 dist-windows compile-macos
.PHONY: tools test-installs test-arm test-arm-cpp test-windows lint-ports lint-workflows

dist: dist-source dist-wheels dist-x86_64 dist-aarch64

dist-source: tools
	$(WITH_TOOLS) python -c 'import scikit_build_core.build as b; b.build_sdist("dist")'
	rm -rf $(SDIST) && mkdir -p $(SDIST)
	tar --extract --touch --strip-components=1 --directory $(SDIST) --file dist/tensorferry-$(VERSION).tar.gz

dist-wheels: dist-source
	rm -rf build/cross/wheels dist/*.whl
	$(call manylinux_wheel,conda)
	$(call manylinux_wheel,python3.11)
	$(WITH_TOOLS) auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist build/cross/wheels/*.whl
	$(WITH_TOOLS) abi3audit --strict --summary dist/*-abi3-*.whl

dist-x86_64: CROSS_SOURCE = $(SDIST)
dist-x86_64: dist-source
	$(call static_linux,x86_64,$(WITH_CCACHE))

dist-aarch64: tools
	$(call static_linux,aarch64)

dist-windows: tools
	@test -e /usr/x86_64-w64-mingw32/lib/libz.a || { echo 'Install libz-mingw-w64-dev for make $@.' >&2; exit 1; }
	$(call cross_build,windows,windows)
	mkdir -p dist
	$(WITH_TOOLS) x86_64-w64-mingw32-strip -o dist/ferry-$(VERSION)-windows-x86_64.exe build/cross/windows/ferry.exe

# Nothing here can run the result, so it is not optimised. PyTorch's headers are the same on every system.
compile-macos: tools deps-test
	$(call cross_build,macos,macos,-DFERRY_OPTIMIZE=-O0 -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
	  -DTorch_DIR="$(TORCH_DIR)",ferry_sim ferry_torch)

test-installs: dist-wheels dist-x86_64 dist-aarch64 deps-build deps-test
	@$(IN_ENV) "$(PYTHON)" -m pytest $(IN_PARALLEL) --dist load tests/release/test_installs.py -m installs \
	  $(if $(BRIEF),-k 'not git_url and not [sdist]')

# The C++ tests run on a processor with all the optional instructions, and the kernels' also on one with few.
test-arm-cpp: dist-aarch64
	$(call needs,qemu-aarch64,qemu-user)
	$(call cross_build,aarch64,linux,-Wno-deprecated -DFERRY_BUILD_TESTS=ON \
	  -DFERRY_GOOGLETEST_SOURCE=$(GOOGLETEST_SOURCE),ferry_tests)
	qemu-aarch64 -cpu max,pauth=off build/cross/aarch64/ferry_tests --gtest_brief=1
	qemu-aarch64 -cpu cortex-a53 build/cross/aarch64/ferry_tests --gtest_brief=1 --gtest_filter='Crc32.*:Cast.*'

test-arm: test-arm-cpp install deps-test
	@$(call command_tests,aarch64,not native) -k 'not over_4_gib'

# Starting Wine's server and services takes seconds, so they are kept running.
test-windows: export WINEPREFIX = $(TOOLS)/wine
test-windows: export WINEDEBUG = -all
test-windows: export POWERSHELL_TELEMETRY_OPTOUT = 1
test-windows: dist-windows install deps-test
	$(call needs,wine,wine and wine64)
	@mkdir -p "$$WINEPREFIX"; trap 'wineserver -k' EXIT; set -e; \
	{ export LC_ALL=C.UTF-8; wineserver -p; wineboot; } </dev/null >/dev/null 2>&1; \
	$(call command_tests,windows,not native and not posix,tests/cross/test_windows.py)

# `make lint-cpp` sees only the code for this host. $(call tidy_port,TARGET,FILES,FOLDERS OF HEADERS)
tidy_port = $(subst run-,,$(RUN_CLANG_TIDY)) -quiet $(2) -- --target=$(1) -std=c++20 -nostdlibinc -Isrc -Iinclude \
  -DFMT_HEADER_ONLY -DNOMINMAX -DWIN32_LEAN_AND_MEAN $(addprefix -isystem ,$(3) $(TOOLS_SITE)/cmeel.prefix/include)
gcc_headers = $(TOOLS)/conda/lib/gcc/$(1)/*/include/c++ $(TOOLS)/conda/lib/gcc/$(1)/*/include/c++/$(1) \
  $(TOOLS)/conda/$(1)/sysroot/usr/include
lint-ports: tools
	$(call tidy_port,x86_64-w64-mingw32,src/os/windows_*.cpp,$(call gcc_headers,x86_64-w64-mingw32))
	$(call tidy_port,aarch64-linux-gnu,src/kernels/*_arm.cpp,$(call gcc_headers,aarch64-conda-linux-gnu))
	$(call tidy_port,arm64-apple-macos14,src/os/macos.cpp) $$($(WITH_TOOLS) python-zig c++ -target aarch64-macos.14.0 \
	  -### -c src/os/macos.cpp -o build/macos.o 2>&1 | grep -oE '"(-isystem|-D)" "[^"]*"' | tr -d '"')

lint-workflows: tools
	$(WITH_TOOLS) actionlint .github/workflows/*.yml

tools: build/tools/ready
build/tools/ready:
	@command -v micromamba >/dev/null || { echo "The builds for other hosts need micromamba. Install it." >&2; exit 1; }
	rm -rf "$(TOOLS)"/conda "$(TOOLS)"/python3.11 "$(TOOLS)"/zlib-*
	micromamba create -y -q -p "$(TOOLS)/conda" -c conda-forge python=3.12 pip cmake ninja ccache actionlint powershell \
	  gxx_impl_linux-64=15 gxx_impl_linux-aarch64=15 gxx_impl_win-64=15 \
	  sysroot_linux-64=2.28 sysroot_linux-aarch64=2.28
	micromamba create -y -q -p "$(TOOLS)/python3.11" -c conda-forge python=3.11
	@# conda's settings for GCC would write this folder into every program, as a place to look for libraries.
	rm "$(TOOLS)"/conda/lib/gcc/*-linux-gnu/*/specs
	$(WITH_TOOLS) python scripts/pip_install.py build
	$(WITH_TOOLS) python scripts/pip_install.py dist
	for target in aarch64:manylinux_2_28_aarch64 macos:macosx_14_0_arm64; do \
	  $(WITH_TOOLS) python -m pip install --quiet --no-deps --only-binary=:all: --platform $${target#*:} \
	    --target "$(TOOLS)/zlib-$${target%:*}" "$$(grep -o 'cmeel-zlib==[0-9.]*' pyproject.toml)" || exit; \
	done
	touch "$@"
