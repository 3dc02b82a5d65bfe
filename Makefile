# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
ON_ALL_CORES = --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: example test test-oldest test-newest test-install lint docs site benchmark benchmark-goals benchmark-calibration benchmark-matrix benchmark-integration benchmark-sampling benchmark-spark

example: .venv-example/ready
	.venv-example/bin/python examples/ticks/fit.py

test: .venv/ready
	.venv/bin/python -m pytest -q $(ON_ALL_CORES)

# The oldest or newest releases that pyproject.toml allows, without Spark. PYTHON= chooses the interpreter.
test-oldest: RESOLUTION = lowest-direct
# Old libraries call what their own, newer dependencies have deprecated.
test-oldest: WARNINGS = -W ignore::DeprecationWarning
# The oldest pandas cannot use the time zones of a newer dateutil.
test-oldest: HELD_BACK = 'python-dateutil>=2.9,<3'
test-newest: RESOLUTION = highest
test-oldest test-newest:
	$(PYTHON) -m venv --clear .venv-$@
	.venv-$@/bin/python -m pip install --quiet uv
	.venv-$@/bin/uv pip install --quiet --python .venv-$@ --resolution $(RESOLUTION) --editable '.[test]' $(HELD_BACK)
	.venv-$@/bin/python -m pytest -q $(ON_ALL_CORES) --ignore tests/spark $(WARNINGS)

# A wheel, and the last commit, each run a fit in a clean environment outside the checkout.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cp examples/ticks/ticks.csv "$$work"; cd "$$work"; \
	$(PYTHON) -m pip wheel --quiet --no-deps "$(CURDIR)"; \
	for source in nestla-*.whl "git+file://$(CURDIR)"; do \
		$(PYTHON) -m venv --clear env; env/bin/python -m pip install --quiet "$$source"; \
		env/bin/nestla fit --formula 'ticks ~ s(height) + (1|brood)' --family nbinomial ticks.csv --output run; \
		env/bin/nestla predict run ticks.csv --output run/again.csv; rm -r run; \
	done

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/ready
	.venv/bin/python docs/write_api.py
	.venv/bin/python docs/write_format.py
	PYSPARK_PYTHON="$(CURDIR)/.venv/bin/python" .venv/bin/python docs/write_outputs.py

site: .venv-site/ready
	rm -rf build/pages && mkdir -p build/pages && cp -R README.md CHANGELOG.md LICENSE docs examples build/pages
	.venv-site/bin/mkdocs build --quiet --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

benchmark: .venv/ready
	.venv/bin/python benchmarks/run.py $(WORKLOADS)

benchmark-goals: .venv/ready
	.venv/bin/python benchmarks/goals.py $(WORKLOADS)

benchmark-calibration: .venv/ready
	.venv/bin/python benchmarks/calibration.py $(DESIGNS) $(OPTIONS)

benchmark-matrix: .venv/ready
	.venv/bin/python benchmarks/matrix.py $(MODELS)
	.venv/bin/python benchmarks/interfaces.py

benchmark-integration: .venv/ready
	.venv/bin/python benchmarks/integration.py $(WORKLOADS)

benchmark-sampling: .venv/ready
	.venv/bin/python benchmarks/sampling.py
	.venv/bin/python benchmarks/full_bayes.py
	.venv/bin/python benchmarks/sampler_ranks.py

benchmark-spark: .venv/ready
	.venv/bin/python benchmarks/spark.py

.venv-example/ready: EXTRAS = [plot]
.venv-site/ready: EXTRAS = [site]
.venv/ready: EXTRAS = [test,lint,spark]
# PySpark is published only as a source archive, with nothing to compile.
.venv-example/ready .venv-site/ready .venv/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --only-binary :all: --no-binary pyspark --editable '.$(EXTRAS)'
	touch $@
