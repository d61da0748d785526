"""A copy-on-write view of all file systems, enforced by overlayfs in a mount namespace.

The changes are stored in a tmpfs, which the kernel frees when the last process exits.
"""

import errno
import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from parity.isolation.kernel import call_libc
from parity.isolation.trees import copy_tree, remove_tree

OVERLAY_ERRORS = (errno.EBUSY, errno.ENOSPC, errno.EOVERFLOW, errno.EROFS, errno.EXDEV)
"""The `errno` values that the overlay itself can cause. For example, an unprivileged
overlay cannot copy up a file of another group, and cannot rename a directory of its lower layer."""

_CLONE_NEWNS, _CLONE_NEWUSER = 0x00020000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 32, 4096, 16384, 1 << 18
_LOCKED_FLAGS = 2 | 4 | 8
"""The flags `nosuid`, `nodev` and `noexec`, which a remount in a user namespace must keep."""
_ROOT = Path("/")
_SHARED_MEMORY = Path("/dev/shm")
_KERNEL_TREES = (Path("/dev"), Path("/proc"), Path("/sys"))
_MAXIMUM_MOUNT_COUNT = 2000


class MountOverlay:
    """An overlayfs view. The constructor moves this single-threaded process into the view.

    The constructor raises `OSError` if a system call fails. The process is then unusable.
    """

    def __init__(self, scratch_directory: Path) -> None:
        self._storage = scratch_directory / "storage"
        self._branch_storage = scratch_directory / "branch"
        self._storage.mkdir()
        self._branch_storage.mkdir()
        self._is_privileged = _enter_mount_namespace()
        self._real_root = os.open(_ROOT, os.O_RDONLY)
        self._mount_points = _read_mount_points()
        _mount_tmpfs(self._storage)
        if not self._is_privileged:  # Overlayfs needs user attributes, which tmpfs has since 6.6.
            os.setxattr(self._storage, "user.parity", b"")
        self._storage_link = Path(f"/proc/self/fd/{os.open(self._storage, os.O_RDONLY)}")
        self._enter(self._storage, None, Path.cwd())

    def create_snapshot(self) -> Path:
        """Copy the overlay's current changes, and return the copy's path for `enter_branch`."""
        snapshot = Path(tempfile.mkdtemp(dir=self._storage_link))
        copy_tree(self._storage_link / "upper", snapshot)
        return snapshot

    def delete_snapshot(self, snapshot: Path) -> None:
        remove_tree(snapshot)

    def enter_branch(self, snapshot: Path) -> None:
        """Move a forked process into a private overlay that starts from `snapshot`."""
        working_directory = Path.cwd()
        os.fchdir(self._real_root)
        os.chroot(os.curdir)
        call_libc("unshare", _CLONE_NEWNS)
        _mount_tmpfs(self._branch_storage)
        self._enter(self._branch_storage, self._storage / snapshot.name, working_directory)

    def _enter(self, storage: Path, snapshot: Path | None, working_directory: Path) -> None:
        builder = _TreeBuilder(storage, snapshot, self._mount_points, self._is_privileged)
        builder.mount_tree(_ROOT)
        builder.mount_unix_sockets()
        os.chroot(builder.root)
        os.chdir(working_directory)


class _TreeBuilder:
    """Mounts an overlay below `root` for each of the host's file systems."""

    def __init__(
        self, storage: Path, snapshot: Path | None, mount_points: set[Path], is_privileged: bool
    ) -> None:
        self.root = storage / "root"
        self.root.mkdir()
        self._storage = storage
        self._snapshot = snapshot
        self._mount_points = mount_points
        self._is_privileged = is_privileged
        self._mount_count = 0

    def mount_tree(self, path: Path) -> None:
        """Mount `path` and all the file systems below it."""
        self._mount_count += 1
        if self._mount_count > _MAXIMUM_MOUNT_COUNT:
            raise OSError(f"the overlay needs more than {_MAXIMUM_MOUNT_COUNT} mounts")
        target = self._get_target(path)
        if not os.access(path, os.F_OK) or not os.access(target, os.F_OK):
            return
        if path in _KERNEL_TREES:
            _mount(path, target, flags=_MS_BIND | _MS_REC)
            if path == _SHARED_MEMORY.parent:
                self.mount_tree(_SHARED_MEMORY)
        elif not path.is_dir():
            _bind_read_only(path, target)
        elif os.access(path, os.X_OK):
            for child in self._mount_directory(path):
                self.mount_tree(child)

    def mount_unix_sockets(self) -> None:
        """Bind-mount the host's Unix sockets, which refuse connections in a lower layer."""
        table = Path("/proc/net/unix").read_text(errors="surrogateescape")
        for name in set(re.findall(r" (/.*)", table)):
            with suppress(OSError):
                path = Path(name).resolve()
                _mount(path, self._get_target(path), flags=_MS_BIND)

    def _mount_directory(self, directory: Path) -> list[Path]:
        """Mount `directory`, and return the paths below it that need separate mounts."""
        below = {point for point in self._mount_points if directory in point.parents}
        try:
            self._mount_overlay(directory, lower=directory)
        except OSError:
            if directory == _ROOT and self._is_privileged:
                raise
        else:
            return sorted(point for point in below if below.isdisjoint(point.parents))
        if not below:
            if Path.cwd().is_relative_to(directory):
                raise OSError(f"overlayfs does not support {directory}")
            _bind_read_only(directory, self._get_target(directory))
            return []
        # In a user namespace, a directory with mounts below it cannot be a layer.
        skeleton = Path(tempfile.mkdtemp(dir=self._storage))
        entries = list(directory.iterdir())
        for entry in entries:
            if entry.is_symlink():
                (skeleton / entry.name).symlink_to(entry.readlink())
            elif os.path.isdir(entry):  # noqa: PTH112  It ignores all errors.
                (skeleton / entry.name).mkdir()
            else:
                (skeleton / entry.name).touch()
        self._mount_overlay(directory, lower=skeleton)
        return [entry for entry in entries if not entry.is_symlink()]

    def _mount_overlay(self, directory: Path, lower: Path) -> None:
        layer_name = hashlib.sha256(bytes(directory) + bytes([lower == directory])).hexdigest()
        upper = self._storage / "upper" / layer_name
        work = self._storage / "work" / layer_name
        upper.mkdir(parents=True)
        work.mkdir(parents=True)
        shutil.copymode(directory, upper)
        lower_layers = [lower]
        if self._snapshot:
            lower_layers.insert(0, self._snapshot / layer_name)
        elif not self._is_privileged and lower == directory:
            _create_ancestors(directory, upper)
        options = [
            f"lowerdir={':'.join(map(_escape_option, lower_layers))}",
            f"upperdir={_escape_option(upper)}",
            f"workdir={_escape_option(work)}",
            "redirect_dir=on,index=off,metacopy=off" if self._is_privileged else "userxattr",
        ]
        _mount("overlay", self._get_target(directory), "overlay", options=",".join(options))

    def _get_target(self, path: Path) -> Path:
        return self.root / path.relative_to(_ROOT)


def _enter_mount_namespace() -> bool:
    """Enter a new mount namespace, and return `True` if no user namespace was required."""
    user_id, group_id = os.geteuid(), os.getegid()
    try:
        call_libc("unshare", _CLONE_NEWNS)
        is_privileged = True
    except OSError:
        call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
        is_privileged = False
    _mount("none", _ROOT, flags=_MS_REC | _MS_PRIVATE)
    return is_privileged


def _read_mount_points() -> set[Path]:
    mount_points = set()
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, file_system, *_ = line.split()
        name = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
        if file_system == b"autofs" and not name.startswith((b"/proc", b"/boot", b"/efi")):
            raise OSError(f"{os.fsdecode(name)} is mounted on demand, which an overlay would hide")
        mount_points.add(Path(os.fsdecode(name)))
    return mount_points


def _create_ancestors(directory: Path, upper: Path) -> None:
    """Create common output directories in `upper`, as copy-up fails for other users' parents."""
    for output_directory in (Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir())):
        for path in (*reversed(output_directory.parents), output_directory):
            if directory in path.parents and os.access(path, os.F_OK):
                (upper / path.relative_to(directory)).mkdir(exist_ok=True)
                shutil.copymode(path, upper / path.relative_to(directory))


def _mount_tmpfs(target: Path) -> None:
    _mount("tmpfs", target, "tmpfs", options="size=20%,mode=700")


def _bind_read_only(source: Path, target: Path) -> None:
    _mount(source, target, flags=_MS_BIND)
    locked_flags = os.statvfs(target).f_flag & _LOCKED_FLAGS
    _mount("none", target, flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked_flags)


def _mount(
    source: Path | str, target: Path, file_system: str = "", flags: int = 0, options: str = ""
) -> None:
    arguments = map(os.fsencode, (source, target, file_system))
    call_libc("mount", *arguments, flags, os.fsencode(options))


def _escape_option(path: Path) -> str:
    return re.sub(r"[,:\\]", r"\\\g<0>", str(path))
