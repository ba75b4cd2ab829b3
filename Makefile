# Each target does its own set-up. Keep to what GNU make 3.81 (macOS) understands.

BIN := .venv/bin
INSTALLED := .venv/installed
TREE := build/tree
FOLDERS := bench cli daemon router shared watchdog worker
PROGRAMS := bubblewrap postgresql redis-server iproute2 prometheus docker-compose chromium dovecot-imapd \
	dovecot-submissiond prometheus-alertmanager git-lfs git-crypt procps squid age openssl
WORKERS ?= 3
# Or each test process would compile all the tests and all of Nightdesk again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run demo showcase test test-long test-model bench chaos lint format docs lock tree

help:
	@echo 'make run         start the service (options: ARGS="--port 8000"), or the demo if no model is set'
	@echo 'make demo        play a team conversation on a scripted model'
	@echo 'make showcase    try it with your model key, in a Matrix room and on a Gitea that run on this machine'
	@echo 'make test        run the tests (options for pytest: ARGS="-k router")'
	@echo 'make test-long   run the tests that need PostgreSQL, Docker or a browser, or take long'
	@echo 'make test-model  run the service against a real model endpoint'
	@echo 'make bench       measure overhead in every sandbox, distributed, and at scale (needs root)'
	@echo 'make chaos       run tasks while processes are killed, frozen and cut off (ten seeds: ARGS="--seeds 1-10")'
	@echo 'make lint        check style, types and the layout'
	@echo 'make format      fix style'
	@echo 'make docs        rewrite the pages of commands, settings and routes from the code'
	@echo 'make lock        rewrite requirements.txt from pyproject.toml (needs uv)'

$(INSTALLED): requirements.txt pyproject.toml
	@sh scripts/install-python-packages.sh
	@touch $@

# `nightdesk models` exits with 3 when no model is set.
run: $(INSTALLED)
	@$(BIN)/nightdesk models; status=$$?; \
	case $$status in \
	0) exec $(BIN)/nightdesk up $(ARGS) ;; \
	3) exec $(BIN)/nightdesk demo ;; \
	*) exit $$status ;; \
	esac

demo: $(INSTALLED)
	@$(BIN)/nightdesk demo

showcase: $(INSTALLED)
	@$(BIN)/python -m tests.showcase

test: $(INSTALLED)
	@sh scripts/install-programs.sh $(PROGRAMS)
	$(BIN)/pytest -n $(WORKERS) -m 'not long and not model' $(ARGS)

test-long: $(INSTALLED)
	@sh scripts/install-programs.sh $(PROGRAMS) docker.io debootstrap podman uidmap gitea git-lfs openssh-server \
		haproxy pgbouncer glewlwyd synapse
	$(BIN)/pytest -n $(WORKERS) -m long $(ARGS)

test-model: $(INSTALLED)
	@sh scripts/install-programs.sh bubblewrap
	$(BIN)/pytest -m model -s tests/promises/test_real_model.py $(ARGS)

bench: $(INSTALLED)
	@sh scripts/install-programs.sh bubblewrap postgresql redis-server docker.io debootstrap
	@$(BIN)/python -m tests.bench $(ARGS)

chaos: $(INSTALLED)
	@sh scripts/install-programs.sh bubblewrap postgresql redis-server
	@$(BIN)/python -m tests.promises.chaos $(ARGS)

lint: $(INSTALLED) tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(TREE) $(BIN)/mypy -p nightdesk
	PYTHONPATH=$(TREE) $(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	$(BIN)/python scripts/reference.py

lock:
	uv pip compile --universal --generate-hashes --no-header --python-version 3.11 --extra dev \
		pyproject.toml --quiet --output-file requirements.txt

# mypy and import-linter can't follow package-dir, so they get the folders as they are once installed.
tree:
	@mkdir -p $(TREE)/nightdesk
	@touch $(TREE)/nightdesk/__init__.py
	@for folder in $(FOLDERS); do ln -sfn ../../../$$folder $(TREE)/nightdesk/$$folder; done
