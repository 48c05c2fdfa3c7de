# This workflow has been checked with actionlint, but it has not run on GitHub yet.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # Some tests make network namespaces, and Ray keeps its objects in shared memory.
      options: --init --privileged --shm-size 4g
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # Some tests read earlier releases from git.
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --system --add safe.directory "$PWD"
      - run: .ci/run

  kubernetes:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - name: Build the images, and load them into kind
        run: |
          version=$(python -c 'import gateway; print(gateway.__version__)')
          ray=$(sed -n 's/^ARG RAY_IMAGE=//p' Dockerfile)
          docker pull "$ray"
          docker build --target slim -t "serve-gateway:$version" .
          docker build --target ray -t "serve-gateway-ray:$version" .
          kind load docker-image "$ray" "serve-gateway:$version" "serve-gateway-ray:$version"
      - run: KUBECONFIG=$HOME/.kube/config make test-kubernetes

  newest-ray:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq libuv1
      - name: Install the newest Ray, past the Makefile's bound
        run: |
          make .venv/has-dev
          .venv/bin/uv pip install --python .venv --upgrade-package ray 'ray[serve]'
      - run: make test-ray-versions OLDER_RAYS=
