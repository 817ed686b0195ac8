name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # tests/releases runs earlier releases from the history.
          fetch-depth: 0
      - name: Allow KVM and user namespaces
        run: |
          sudo chmod 666 /dev/kvm
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: The whole suite on qemu with KVM, and the contract on gvisor
        run: ./run test
        env:
          KEYVM_RUNTIME: qemu
          KEYVM_ACCELERATOR: kvm
      - name: The contract on microsandbox
        run: .venv/bin/pytest -m contract
        env:
          KEYVM_RUNTIME: microsandbox

  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --require-hashes -r requirements/dev.txt && pip install --no-deps .
      - name: The daemon, the CLI and both MCP servers
        run: pytest --noconftest tests/common/test_portable.py tests/mcp_servers/shell/test_paths.py
      # Hosted runners of these kinds cannot always nest virtual machines. Set the variable where they can.
      - name: The demo on microsandbox
        if: vars.DESKTOP_RUNNERS_VIRTUALIZE == 'true'
        run: keyvm demo
