"""Fork the workers of `parity check` from servers that have already imported the libraries.

The imports dominate the run time of a small check. Tests of process startup bypass the servers.
The cost of a fork grows with the memory of its process, so each framework has its own server.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from parity.runner import worker

_CONTEXT = multiprocessing.get_context("forkserver")
_LARGE_LIBRARY_PATTERN = re.compile(rb"lightning|torchmetrics|sklearn|matplotlib")


def preload_modules(*names):
    """Import the modules `names` in a fork server, and exclude them from garbage collection."""
    gc.disable()
    for name in names:
        with suppress(ImportError):  # The environment of `make test-newest` has fewer libraries.
            importlib.import_module(name)
    gc.freeze()  # A collection in a worker would copy every page of the server's memory.
    gc.enable()


@functools.cache
def _get_server(name):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([f"tests.helpers.{name}_server"])
    return server


def _select_server(side):
    """Return the name of the server for `side`, given the scripts in the working directory."""
    sources = (path.read_bytes() for path in Path.cwd().glob("*.py"))
    needs_libraries = side == "torch" and any(map(_LARGE_LIBRARY_PATTERN.search, sources))
    return "lightning" if needs_libraries else side


def start_preloaded(server_name, function, *arguments):
    """Return a started process that calls `function` in a fork of the server `server_name`."""
    process = _CONTEXT.Process(target=function, args=arguments)
    connect = _get_server(server_name).connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process.start()
    return process


class PreloadedProcess:
    """A test double for `start_process`."""

    def __init__(self, python, module, sockets, log_path, kernel=None):
        server_name = _select_server(side=log_path.stem)
        arguments = module, sockets, log_path, Path.cwd(), kernel
        self._process = start_preloaded(server_name, _run_worker, *arguments)
        self.pid = self._process.pid

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def _run_worker(module, sockets, log_path, working_directory, kernel):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)
    os.chdir(working_directory)
    sys.dont_write_bytecode = True
    with log_path.open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if kernel:
        kernel.apply(log_path.with_suffix(""))
    worker.main(module, *(str(socket.detach()) for socket in sockets))
