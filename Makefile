# Each is an installed interpreter of that version, or else conda-forge's, downloaded on first use.
PYTHON ?= $$(tools/find_python.sh $$(cat .python-version))
PYTHON310 ?= $$(tools/find_python.sh 3.10)
PYTHON315 ?= $$(tools/find_python.sh 3.15)
BIN := .venv/bin

# Packages are installed with --no-compile, so only imported modules are compiled, and that bytecode must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-arm test-jetpack6 test-python315 test-v4l2 lint wheel benchmark energies

setup: .venv/ready

.venv/pyvenv.cfg: .python-version
	python="$(PYTHON)" && "$$python" -m venv --clear .venv

.venv/ready: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --no-compile --editable '.[train,dev]'
	touch $@

demo: setup
	$(BIN)/dde demo --overwrite

# One thread each, or the two processes would spin against each other.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# mypy and import-linter do not follow the package-dir table, so they read a built copy.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/site .
	cd build/site && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p densedisp_edge
	cd build/site && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

wheel: setup
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

benchmark: setup
	$(BIN)/python benchmarks/sgbm_comparison.py "$${DDE_DATA:?set it to the directory of the data sets}"
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/robustness.py "$$DDE_DATA"
	$(BIN)/python benchmarks/faults.py "$$DDE_DATA"
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/reports.py
	$(BIN)/python benchmarks/precision.py "$$DDE_DATA"
	$(BIN)/python benchmarks/solver.py "$$DDE_DATA"
	$(BIN)/python benchmarks/backward.py

energies: setup
	$(BIN)/python benchmarks/energies.py "$${DDE_DATA:?set it to the directory that holds mrf/}/mrf"

# The recipe of docs/jetson.md, then the runtime's tests on what it installed: JetPack 6's versions, without torch.
JETPACK6_TESTS := runtime/test_stereo.py runtime/backends/cpu/test_bands.py runtime/sources runtime/profiling \
	runtime/test_system_info.py runtime/test_recalibration.py calib/health calib/test_rectification.py calib/test_formats.py calib/test_user_files.py data/test_images.py test_base_install.py

test-jetpack6: wheel
	python="$(PYTHON310)" && tests/install/jetson_recipe.sh "$$python"
	@# pip evaluates environment markers for its own interpreter, whatever --python-version says.
	for python in 3.10 3.12; do \
		.venv-jetpack6/dde/bin/pip install --quiet --dry-run --ignore-installed --target build/none --only-binary :all: \
			--python-version $$python --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
			--platform manylinux2014_aarch64 dist/*.whl 'numpy<2' 'cuda-bindings==12.*' || exit; \
	done
	.venv-jetpack6/dde/bin/pip install --quiet --no-compile 'numpy<2' hypothesis pytest scikit-image
	cd tests && TMPDIR=$$(mktemp -d) OMP_NUM_THREADS=1 ../.venv-jetpack6/dde/bin/pytest $(JETPACK6_TESTS)

# The base installation where onnxruntime has no wheel. The git URL installs HEAD, without uncommitted changes.
test-python315:
	python="$(PYTHON315)" && "$$python" -m venv --clear .venv-base315
	.venv-base315/bin/pip install --quiet --no-compile "git+file://$(CURDIR)" hypothesis pytest
	cd tests && TMPDIR=$$(mktemp -d) OMP_NUM_THREADS=1 ../.venv-base315/bin/pytest install

# The runtime on aarch64, under qemu-user. Debian packages: qemu-user-static.
test-arm: wheel
	tests/arm/setup.sh dist/*.whl
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/arm

# Cameras on the kernel's vivid driver, under qemu-system. The script's header lists its Debian packages.
test-v4l2: setup
	tests/v4l2/run.sh
