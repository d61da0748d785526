"""A blocked call is skipped only if that cannot affect the training."""

import textwrap

import pytest

from tests.helpers.sandboxed import run_sandboxed

PREAMBLE = """\
import json, logging, os, shutil, subprocess, sys, threading, time, requests, torch, urllib.request
model, history, url = torch.nn.Linear(1, 1), [], {url!r}
def serialize(model): return b"weights"
begin_training()
"""
FIRST_LINE = PREAMBLE.count("\n") + 1

SKIPPED = {
    "an argument from the model": "requests.put(url, data=serialize(model))",
    "a printed response": "reply = requests.post(url)\nprint(f'{reply.elapsed:.2f}', model)",
    "a logged response": "reply = requests.post(url)\nlogging.warning('%s', reply.text)",
    "an assertion": "reply = requests.post(url)\nassert reply.ok",
    "a branch that raises": """
        reply = requests.post(url)
        if reply.status_code not in (200, 201):
            raise RuntimeError(f"cannot upload {model}")
    """,
    "a context manager": """
        with urllib.request.urlopen(url) as reply, open("best.pt", "w") as file:
            history.append(1)
            reply.read()
        assert history == [1]
    """,
    "a retry loop": """
        for attempt in range(3):
            reply = requests.post(url, json={"history": history})
            if reply.ok:
                break
            time.sleep(1000)
    """,
    "a function that returns its success": """
        def notify():
            reply = requests.post(url, data=serialize(model))
            if reply.ok:
                return True
            return False
        sent = notify()
    """,
    "a handler of the user's": """
        try:
            requests.post(url)
            history.append(1)
        except OSError:
            history.append(2)
        assert history == [1]
    """,
    "a chain of requests": """
        name, size = json.loads(urllib.request.urlopen(url).read())
        requests.put(f"{url}/{name}")
    """,
    "a comprehension": "[requests.put(url, data=serialize(model)) for _ in range(2)]",
    "a helper whose status is logged": """
        def notify():
            reply = requests.post(url)
            return reply.status_code == 200
        if not notify():
            print("failed")
        for attempt in range(3):
            succeeded = notify()
            if succeeded:
                break
    """,
    "an exit with an error": "if not requests.post(url).ok:\n    sys.exit(1)",
    "a checkpoint that is uploaded and then loaded": """
        def upload_file(path): requests.put(url, open(path, "rb"))
        torch.save(model.state_dict(), "best.pt")
        upload_file("best.pt")
        os.system(f"curl -s {url}/best.pt -T best.pt && echo done")
        torch.load("best.pt")
    """,
    "a command's status": "if os.system(f'curl -s {url}') != 0:\n    print('failed')",
    "a command that retries": "os.system(f'until curl -s {url}; do sleep 1; done')",
}
NEEDED = {
    "a stop signal": """
        reply = requests.get(url)
        for epoch in range(2):
            model.train()
            if reply.json()["stop"]:
                break
    """,
    "a stop signal as text": """
        reply = requests.get(url)
        for epoch in range(2):
            model.train()
            if "stop" in str(reply.content):
                break
    """,
    "a flag that a skipped branch sets": """
        reply, stop = requests.get(url), False
        if reply.ok:
            stop = True
        while not stop:
            model.train()
    """,
    "a branch that changes the model": "reply = requests.get(url)\nif reply.ok:\n    model.eval()",
    "a branch that changes a list": "reply = requests.get(url)\nif reply.ok:\n    history.pop()",
    "weights as an argument": "model.load_state_dict(requests.get(url).json())",
    "weights in a variable": "state = requests.get(url).json()\nmodel.load_state_dict(state)",
    "a batch": "batch = requests.get(url).json()\nloss = model(torch.tensor(batch))",
    "a fallback of the user's": """
        reply = requests.get(url)
        try:
            model.bias.data.fill_(float(reply.text))
        except:
            model.bias.data.zero_()
    """,
    "an outdated file": "urllib.request.urlretrieve(url, 'best.pt')\nopen('best.pt').read()",
    "a checkpoint that a download replaces": """
        torch.save({}, "best.pt"); urllib.request.urlretrieve(url, "best.pt")
        torch.load("best.pt")
    """,
    "a checkpoint that a command replaces": """
        torch.save({}, "best.pt"); os.system(f"curl -s -o best.pt {url}")
        torch.load("best.pt")
    """,
    "a copy after a command": "os.system(f'curl -s {url} && cp results.csv best.pt')",
    "a copy after a request": "if requests.get(url).ok:\n    shutil.copy('results.csv', 'best.pt')",
    "a remote exit": "if requests.get(url).json()['stop']:\n    sys.exit(0)",
    "a remote interrupt": "if requests.get(url).json()['stop']:\n    raise KeyboardInterrupt",
    "a stop file": "if requests.get(url).json()['stop']:\n    open('STOP', 'w').write('1')",
    "an event": "stop, reply = threading.Event(), requests.get(url)\nif reply.ok:\n    stop.set()",
    "a thread": """
        def poll(): threading.Event().set() if requests.get(url).ok else None
        thread = threading.Thread(target=poll)
        thread.start(), thread.join()
    """,
    "a suppressed error": """
        import contextlib; reply = requests.get(url)
        with contextlib.suppress(BaseException):
            model.train(bool(reply.ok))
    """,
    "a program's output": """
        output = subprocess.run([sys.executable, "-c", f"import urllib.request as r; r.urlopen({url!r})"], capture_output=True)
        model.train(output.stdout == b"train")
    """,  # noqa: E501
}


def run_case(server, source):
    body = textwrap.dedent(source).strip()
    return run_sandboxed(f"{PREAMBLE.format(url=server.url)}{body}\n")


@pytest.mark.parametrize("source", SKIPPED.values(), ids=SKIPPED)
def test_the_script_continues(server, source):
    result = run_case(server, source)
    result.assert_completed()
    assert result.get_blocked_lines()
    assert not server.requests


@pytest.mark.parametrize("source", NEEDED.values(), ids=NEEDED)
def test_the_blocked_line_is_a_dependency(server, source):
    assert run_case(server, source).dependency_lines == [FIRST_LINE]
    assert not server.requests


def test_an_error_of_the_scripts_own_is_not_skipped(server):
    result = run_case(server, "requests.post(url)\nmodel.no_such_method()")
    assert "no_such_method" in result.error
    assert not result.dependency_lines


def test_an_error_that_only_sounds_like_the_network_is_not_skipped(server):
    result = run_sandboxed(f"""
        import socket
        idle_connection = socket.create_connection(("127.0.0.1", {server.server_port}))
        begin_training()
        print(socket.connected_layers)
    """)
    assert "AttributeError" in result.error


def test_rewritten_code_behaves_as_before():
    nested_loops = "".join(f"{' ' * depth}for _ in range(1):\n" for depth in range(12))
    branches = "".join(f"elif len([]) == {value}: pass\n" for value in range(1, 40))
    run_sandboxed(f'''
"""Docstring."""
from __future__ import annotations
import contextlib, dataclasses, enum, sys
events = []
@contextlib.contextmanager
def record(name):
    events.append(name)
    try:
        yield name
    finally:
        events.append(name.upper())
class Mode(enum.Enum):
    TRAIN = enum.auto()
@dataclasses.dataclass
class Options:
    sizes: list[int] = dataclasses.field(default_factory=list)
def divide(value):
    global count
    count = len(events)
    try:
        return int(1 / value)
    except ZeroDivisionError:
        assert sys.exc_info()[0] is ZeroDivisionError
        raise
with record("a") as first, record(first + "b"), contextlib.suppress(ZeroDivisionError):
    divide(0)
{nested_loops}{" " * 12}print()
if len([]): pass
{branches}
assert (__doc__, events, count) == ("Docstring.", ["a", "ab", "AB", "A"], 2)
assert (len(Mode), Options().sizes) == (1, [])
''').assert_completed()
