"""Magics, shell escapes and Colab's modules, in a sandboxed worker without a training."""

from functools import partial
from pathlib import Path

import pytest

from parity.checks.scripts.sources import resolve_script
from parity.runner.notebooks.system import disable_package_managers, expand_variables
from tests.helpers.kernels import KERNELS
from tests.helpers.notebooks import write_notebook
from tests.helpers.preloaded import PreloadedProcess
from tests.helpers.sandboxed import run_script_sandboxed

pytestmark = pytest.mark.usefixtures("preloaded")


def run_cells(*sources, arguments=()):
    path = write_notebook("notebooks/main.ipynb", *sources)
    return run_script_sandboxed(resolve_script("torch", path, list(arguments), is_module=False))


@pytest.mark.parametrize("kernel", ["default", "no namespaces"])
def test_file_magics_take_effect_only_in_the_sandbox(monkeypatch, kernel):
    start_process = partial(PreloadedProcess, kernel=KERNELS[kernel])
    monkeypatch.setattr("parity.checks.scripts.workers.start_process", start_process)
    write_notebook("notebooks/setup.ipynb", "included = 'notebook'")
    run_cells(
        "import os\nassert os.path.basename(os.getcwd()) == 'notebooks'",
        "%run ./setup.ipynb\nassert included == 'notebook'",
        "name = 'work'\n!mkdir {name}\n%cd $name\n%cd /content/missing",
        "%%writefile helper.py\nimport sys\nwords = sys.argv[1:]",
        "%%writefile -a helper.py\nis_main = __name__ == '__main__'",
        "import helper\nassert not helper.is_main",
        "%run helper a 'b c'\nassert is_main and words == ['a', 'b c']",
        "%env COLOR=red\nlines = !echo $COLOR; ls\nassert lines == ['red', 'helper.py'], lines",
        "%%bash\necho 1 > one.txt",
        "cd ..",
        "assert open('work/one.txt').read() == '1\\n'",
    ).assert_completed()
    assert sorted(path.name for path in Path("notebooks").iterdir()) == [
        "main.ipynb",
        "setup.ipynb",
    ]


def test_notebook_environment():
    run_cells(
        "%matplotlib inline\n%load_ext autoreload\n%autoreload 2\nlen?\ndisplay(1)",
        "from __future__ import annotations\ndef function(x: Undefined): pass",
        "%%capture log\nprint('text')",
        "assert log.stdout == 'text\\n'",
        "%%script false --no-raise-error\n1 / 0",
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--rate')",
        "assert parser.parse_args().rate == '2'",
        "from IPython import get_ipython\n%env A=1\nassert not hasattr(get_ipython(), 'kernel')",
        "from tqdm.notebook import tqdm\nassert list(tqdm([1])) == [1]",
        "try:\n    import google.colab\nexcept ImportError:\n    pass\nelse:\n    1 / 0",
        arguments=["--rate", "2"],
    ).assert_completed()


def test_package_managers_do_not_run():
    Path("notebooks").mkdir()
    Path("notebooks/pip").write_text("#!/bin/sh\ntouch installed\n")
    Path("notebooks/pip").chmod(0o755)
    run_cells(
        "import os\nos.environ['PATH'] = f\"{os.getcwd()}:{os.environ['PATH']}\"",
        "%pip install a\n!pip install a && touch continued",
        "pip install a",
        "%%bash\necho\npip install a",
        "assert os.path.exists('continued') and not os.path.exists('installed')",
        "os.system('pip install a')\nassert os.path.exists('installed')",
    ).assert_completed()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pip3 -q install a", "true -q install a"),
        ("/opt/bin/python3.11 -m pip install a", "true install a"),
        ("sudo -E apt-get update && A=1 conda install b; ls", "true update && true install b; ls"),
        ("yes | uv pip install a", "yes | true pip install a"),
        ("conda run python a.py", "conda run python a.py"),
        ("echo pip install; ./pipeline a", "echo pip install; ./pipeline a"),
    ],
)
def test_package_manager_is_replaced_in_command(command, expected):
    assert disable_package_managers(command) == expected


@pytest.mark.parametrize(
    "text",
    ["{a + 1} $a $b.real", "{a:03d}", "$$a {{a}} '$a'", "$a $UNDEFINED", "awk '{print $1}'", "{}"],
)
def test_variables_expand_as_in_ipython(text):
    from IPython.utils.text import DollarFormatter

    namespace = {"a": 1, "b": 2j}
    try:
        expected = DollarFormatter().vformat(text, [], namespace)
    except (NameError, SyntaxError):
        expected = text
    assert expand_variables(text, namespace) == expected


def test_colab_functions_without_effect_are_ignored():
    run_cells(
        "from google.colab import drive, files\ndrive.mount('/content/drive')",
        "%%writefile data.csv\n1",
        "assert files.upload()['data.csv'] == b'1\\n'\nfiles.download('data.csv')",
    ).assert_completed()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("%store -r a", "NotebookFeatureError: the magic %store"),
        ("%%cython\na = 1", "NotebookFeatureError: the magic %%cython"),
        ("await a", "NotebookFeatureError: top-level await"),
        ("from google.colab import userdata\nuserdata.get('a')", "userdata.get, which needs Colab"),
        ("a = 1\nb = = 2", "SyntaxError: invalid syntax"),
    ],
)
def test_unsupported_cell_raises_when_it_is_reached(source, message):
    assert message in run_cells(source).error
    run_cells("raise SystemExit", source).assert_completed()
