import pytest

from parity.runner.commands import find_output_paths, has_effects_after_network_access


@pytest.mark.parametrize(
    ("command", "is_output"),
    [
        ("curl -o best.pt http://host/model", True),
        ("curl http://host/model>best.pt", True),
        ("wget -q http://host/best.pt", True),
        ("aws s3 cp s3://bucket/model best.pt", True),
        ("bash -c 'scp host:model best.pt; echo done'", True),
        ("aws s3 cp best.pt s3://bucket/best.pt", False),
        ("curl http://host/best.pt -T best.pt", False),
        ("curl -F file=@best.pt http://host", False),
        ("python upload.py best.pt", False),
    ],
)
def test_find_output_paths_excludes_uploads(command, is_output):
    assert ("best.pt" in find_output_paths(command)) == is_output


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("curl http://host && touch STOP", True),
        ("curl http://host && echo 1 > STOP", True),
        ("sh -c 'curl http://host | tar x'", True),
        ("python notify.py\ncp last.pt best.pt", True),
        ("tar cf runs.tar runs && curl -T runs.tar http://host || echo failed", False),
        ("git add . && git commit -m 'a && b' && git push", False),
        ("until curl http://host; do sleep 2; done", False),
    ],
)
def test_effects_after_network_access_are_detected(command, expected):
    assert has_effects_after_network_access(command) == expected
