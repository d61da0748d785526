"""Estimate what a blocked shell command would have changed."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePosixPath

UPLOAD_NAME = re.compile("upload|push|publish|notify|^put|^post|^send|^stor|^log_", re.IGNORECASE)
"""Matches the names of upload functions and programs, which only read their file arguments."""

_NETWORK_CLIENTS = (
    "aws", "az", "curl", "dvc", "gcloud", "git", "gsutil", "hf", "huggingface-cli", "kaggle",
    "mail", "rclone", "rsync", "scp", "ssh", "wget",
)  # fmt: skip
_WITHOUT_EFFECT = (":", "break", "done", "echo", "exit", "fi", "printf", "sleep", "true")
_KEYWORDS = ("!", "do", "else", "if", "then", "until", "while")
_SEPARATORS = ("&&", "||", ";", "|", "&", "\n")
_OUTPUT_OPTIONS = (">", ">>", "-o", "-O", "--output")
_INPUT_OPTIONS = ("<", "-T", "--upload-file")


def find_output_paths(command: str) -> Iterator[str]:
    """Yield the words of `command` that may name a file or directory that it writes."""
    for words in _split_commands(command):
        for previous, word in pairwise(words):
            if previous in _OUTPUT_OPTIONS:
                yield word
            if "://" in word and (words[0] == "wget" or "-O" in words):
                yield PurePosixPath(word).name
        is_upload = any(UPLOAD_NAME.search(word) for word in words[:3])
        if len(words) > 1 and words[-2] not in _INPUT_OPTIONS and not is_upload:
            yield words[-1]


def has_effects_after_network_access(command: str) -> bool:
    """Return whether `command` has a side effect after a request: `curl URL && touch STOP`."""
    commands = _split_commands(command)
    programs = [PurePosixPath(words[0]).name for words in commands]
    first_client = next((i for i, name in enumerate(programs) if name in _NETWORK_CLIENTS), 0)
    return any(
        program not in _NETWORK_CLIENTS and (program not in _WITHOUT_EFFECT or ">" in words)
        for program, words in list(zip(programs, commands, strict=True))[first_client + 1 :]
    )


def _split_commands(command: str) -> list[list[str]]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:  # The shell will reject its quotes too.
        return []
    if tokens[1:2] == ["-c"] and tokens[0].endswith("sh"):
        return _split_commands(" ".join(tokens[2:3]))
    commands: list[list[str]] = [[]]
    for token in tokens:
        if token in _SEPARATORS:
            commands.append([])
        elif commands[-1] or token not in _KEYWORDS:
            commands[-1].append(token)
    return list(filter(None, commands))
