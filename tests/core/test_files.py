import os
import stat
import struct
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import parity
import torch_side
from parity.core.files import atomic_write


def test_second_concurrent_writer_fails_without_overwrite(tmp_path):
    path = tmp_path / "keras.json"

    def write_both():
        with atomic_write(path, overwrite=False) as slower:
            slower.write(b"slower")
            with atomic_write(path, overwrite=False) as faster:
                faster.write(b"faster")

    with pytest.raises(parity.InputError, match="--overwrite"):
        write_both()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"faster"]


USER_ID = 4242
OTHER_ID = 4343
IS_ROOT = os.geteuid() == 0
ACL_ATTRIBUTE = "system.posix_acl_access"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="os.setxattr is Linux-only")
root_only = pytest.mark.skipif(not IS_ROOT, reason="only root can create files of another user")


@pytest.fixture
def target():
    """An existing file. Unlike `tmp_path`, its directory is accessible to every user."""
    previous_umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        path = Path(directory, "weights.pt")
        path.write_bytes(b"old")
        yield path
    os.umask(previous_umask)


@contextmanager
def drop_privileges(groups=()):
    """Run the block as `USER_ID`, unless the process is already unprivileged."""
    with ExitStack() as stack:
        if IS_ROOT:
            stack.callback(os.setgroups, os.getgroups())
            stack.callback(os.setegid, os.getegid())
            stack.callback(os.seteuid, 0)
            os.setgroups(groups)
            os.setegid(USER_ID)
            os.seteuid(USER_ID)
        yield


def replace_content(path):
    with atomic_write(path) as file:
        file.write(b"new")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def encode_acl(user_id, permissions):
    """Return an ACL that grants access only to the owner and to `user_id`."""
    no_id = 0xFFFFFFFF
    entries = [
        (0x01, 6, no_id),  # Owner.
        (0x02, permissions, user_id),
        (0x04, 0, no_id),  # Owning group.
        (0x10, permissions, no_id),  # Mask.
        (0x20, 0, no_id),  # Other.
    ]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


@pytest.mark.parametrize("mode", [0o200, 0o600, 0o640, 0o666, 0o755], ids=oct)
def test_the_mode_is_kept_and_the_temporary_file_is_never_more_readable(target, mode):
    target.chmod(mode)
    with atomic_write(target) as file:
        [temporary_path] = target.parent.glob(".*.tmp")
        assert get_mode(temporary_path) & ~mode == 0
        file.write(b"new")
    assert (get_mode(target), target.stat().st_size) == (mode, 3)


def test_a_mode_change_during_the_write_is_kept(target):
    with atomic_write(target):
        target.chmod(0o600)
    assert get_mode(target) == 0o600


def test_a_new_file_follows_the_umask(target):
    target.unlink()
    os.umask(0o027)
    replace_content(target)
    assert get_mode(target) == 0o640


def test_a_symbolic_link_is_followed(target):
    target.chmod(0o600)
    link = target.with_name("latest.pt")
    link.symlink_to(target.name)
    replace_content(link)
    assert (link.is_symlink(), target.read_bytes(), get_mode(target)) == (True, b"new", 0o600)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch_side.save({}, path),
        lambda path: torch_side.ModelCheckpoint(torch.nn.Linear(1, 1), path).step({"val_loss": 1}),
    ],
    ids=["save", "ModelCheckpoint"],
)
def test_torch_side_keeps_a_private_file_private(target, save):
    target.chmod(0o600)
    save(target)
    assert isinstance(torch.load(target), dict)
    assert get_mode(target) == 0o600


def test_a_read_only_file_is_rejected_as_by_torch_save(target):
    target.chmod(0o444)
    torch.save({}, target.with_name("warm-up.pt"))  # Its lazy imports may need the privileges.
    with drop_privileges():
        with pytest.raises(RuntimeError):
            torch.save({}, target)
        with pytest.raises(parity.InputError, match="Permission denied"):
            torch_side.save({}, target)
    assert target.read_bytes() == b"old"
    assert not list(target.parent.glob(".*"))


@root_only
def test_root_replaces_a_read_only_file_and_keeps_its_owner(target):
    os.chown(target, USER_ID, OTHER_ID)
    target.chmod(0o440)
    replace_content(target)
    assert (target.stat().st_uid, target.stat().st_gid) == (USER_ID, OTHER_ID)
    assert (target.read_bytes(), get_mode(target)) == (b"new", 0o440)


@root_only
def test_a_group_member_keeps_the_group(target):
    os.chown(target, OTHER_ID, OTHER_ID)
    target.chmod(0o660)
    with drop_privileges(groups=[OTHER_ID]):
        replace_content(target)
    assert (target.stat().st_gid, get_mode(target)) == (OTHER_ID, 0o660)


@root_only
@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_another_group_gains_no_access(target, mode, expected):
    os.chown(target, USER_ID, OTHER_ID)
    target.chmod(mode)
    with drop_privileges():
        replace_content(target)
    assert (target.stat().st_gid, get_mode(target)) == (USER_ID, expected)


@linux_only
def test_the_acl_and_extended_attributes_are_kept(target):
    attributes = {ACL_ATTRIBUTE: encode_acl(OTHER_ID, 4), "user.run": b"7"}
    for name, value in attributes.items():
        os.setxattr(target, name, value)
    replace_content(target)
    assert {name: os.getxattr(target, name) for name in attributes} == attributes
    assert get_mode(target) == 0o640


@linux_only
@root_only
def test_an_acl_is_not_applied_to_another_group(target):
    os.chown(target, OTHER_ID, OTHER_ID)
    os.setxattr(target, ACL_ATTRIBUTE, encode_acl(USER_ID, 6))
    with drop_privileges():
        replace_content(target)
    assert (target.read_bytes(), get_mode(target)) == (b"new", 0o600)


@linux_only
def test_the_default_acl_of_the_directory_is_not_inherited(target):
    target.chmod(0o640)
    os.setxattr(target.parent, "system.posix_acl_default", encode_acl(OTHER_ID, 6))
    replace_content(target)
    assert ACL_ATTRIBUTE not in os.listxattr(target)
    assert get_mode(target) == 0o640
