# Copy this to .github/workflows/parity.yml, and put in the names of your two scripts.
# Your requirements.txt has their libraries, and a line with the address of your clone of stop-parity:
#     stop-parity[all] @ git+https://example.com/you/stop-parity.git
name: parity
on: [push, pull_request]
permissions:
  contents: read
jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt
      - run: parity check train_keras.py train_torch.py --html parity.html
      - uses: actions/upload-artifact@v5
        if: failure()
        with:
          name: parity
          path: parity.html
