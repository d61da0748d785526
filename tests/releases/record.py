"""Install old Keras releases, and record their decisions on the generated cases.

    python -m tests.releases.record [keras-2.6.0 ...]

Requires pyenv with Python 3.6 to 3.9, and 3.11. The releases cover both sides of every
boundary in `parity.stopping.behaviours`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDINGS_DIRECTORY = Path(__file__).with_name("recorded")

_REQUIREMENTS_2018 = (
    "tensorflow==1.10.1 protobuf==3.6.1 numpy==1.14.5 grpcio==1.15.0 absl-py==0.5.0 h5py==2.8.0 "
    "markdown==3.0.1 werkzeug==0.14.1 wheel==0.32.1 termcolor==1.1.0 gast==0.2.2 scipy==1.1.0 "
    "pyyaml==3.13"
)

# (Python version, base requirements) -> the releases recorded there. A `tf-keras` release
# older than 2.14 is the `tf.keras` inside TensorFlow; so are keras-2.4 and 2.5.
ENVIRONMENTS = {
    ("3.6", _REQUIREMENTS_2018): ["keras-2.2.2"],
    ("3.7", "tensorflow==1.15.5 protobuf<3.21"): ["keras-2.3.1", "keras-2.2.3"],
    ("3.8", "tensorflow-cpu==2.2.3 protobuf<3.21"): ["tf-keras-2.2.3"],
    ("3.8", "tensorflow-cpu==2.4.4"): ["tf-keras-2.4.4"],
    ("3.8", "tensorflow-cpu==2.5.3"): ["tf-keras-2.5.3"],
    ("3.9", "tensorflow-cpu==2.6.5"): ["keras-2.6.0"],
    ("3.9", "tensorflow-cpu==2.7.4 numpy<1.24"): ["keras-2.7.0"],
    ("3.9", "tensorflow-cpu==2.10.1 numpy<2"): ["keras-2.10.0"],
    ("3.9", "tensorflow-cpu==2.11.1 numpy<2"): ["keras-2.11.0"],
    ("3.9", "tensorflow-cpu==2.12.1"): ["keras-2.12.0"],
    ("3.11", "tensorflow-cpu==2.15.1"): ["keras-2.15.0", "tf-keras-2.15.1"],
    ("3.11", "tensorflow-cpu==2.16.2 dm-tree"): [
        "tf-keras-2.16.0", "keras-3.0.0", "keras-3.6.0", "keras-3.7.0",
    ],
    ("3.11", "tensorflow-cpu==2.19.1"): [
        "keras-3.10.0", "keras-3.11.0", "keras-3.14.1", "keras-3.15.0",
    ],
}  # fmt: skip


def run_command(*command, **environment):
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **environment}
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def record_release(release, python, directory):
    package, _, version = release.rpartition("-")
    module = package.replace("-", "_")
    if package == "tf-keras" and int(version.split(".")[1]) < 14:
        module = "tensorflow.keras"
    else:
        # tf-keras would install a second TensorFlow.
        pip_flags = ["--no-deps"] if package == "tf-keras" else []
        run_command(python, "-m", "pip", "install", "-q", *pip_flags, f"{package}=={version}")
    output_path = directory / "observed.json"
    run_command(python, "-W", "ignore", "-m", "tests.releases.observe_keras", module, output_path)
    frozen = run_command(python, "-m", "pip", "freeze").lower().split()
    prefixes = (
        "keras==",
        "tf_keras==",
        "tf-keras==",
        "tensorflow==",
        "tensorflow-cpu==",
        "numpy==",
    )
    installed = [line for line in frozen if line.startswith(prefixes)]
    document = {"installed": installed, **json.loads(output_path.read_text())}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()]
    (RECORDINGS_DIRECTORY / f"{release}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print("recorded", release, flush=True)


def main(requested_releases):
    for (version, packages), releases in ENVIRONMENTS.items():
        selected_releases = [
            release
            for release in releases
            if release in requested_releases or not requested_releases
        ]
        if not selected_releases:
            continue
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            base = Path(run_command("pyenv", "prefix", version).strip(), "bin", "python")
            run_command(base, "-m", "venv", directory)
            python = directory / "bin" / "python"
            run_command(python, "-m", "pip", "install", "-q", "--no-compile", *packages.split())
            for release in selected_releases:
                record_release(release, python, directory)


if __name__ == "__main__":
    main(sys.argv[1:])
