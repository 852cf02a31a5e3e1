PYTHON ?= python3
EGL = libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: train test docs gif lint setup egl

train: setup  # make train ARGS="--env-id SafetyCarButton1"
	.venv/bin/python stica_safety_gym.py $(ARGS)

test: setup
	.venv/bin/python -m pytest

docs: .venv/installed  # the tables and curves, from results/
	.venv/bin/python -m tools.table
	.venv/bin/python -m tools.plot

gif: setup  # the README's: the shipped agent's first evaluation episode
	.venv/bin/python stica_safety_gym.py --evaluate pretrained/SafetyPointButton1 --eval-episodes 1
	cp pretrained/SafetyPointButton1/pictures/evaluate-seed-1/episode.gif docs/agent.gif

lint: .venv/installed
	.venv/bin/python -m pip install --quiet ruff mypy types-PyYAML
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m mypy *.py tools
	.venv/bin/python -m mypy ablations

setup: .venv/installed egl

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -r requirements.txt
	.venv/bin/python -m pip install --no-deps safety-gymnasium==1.0.0
	touch $@

# On Linux, MuJoCo renders through EGL. Where it cannot yet and there is apt, install Mesa's.
egl: .venv/installed
	@if command -v apt-get >/dev/null && ! MUJOCO_GL=$${MUJOCO_GL:-egl} .venv/bin/python -c \
		'import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>")).close()' 2>/dev/null; then \
		set -x; $(SUDO) apt-get update && $(SUDO) apt-get install -y $(EGL); fi
