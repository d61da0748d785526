"""Writers of small files in the formats of Keras's datasets."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np

PROTOCOLS = ["python2", 2, 3, 4, 5]


class Python2Pickler(pickle._Pickler):
    """Write strings and bytes as Python 2's `str`."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        content = value.encode() if isinstance(value, str) else value
        opcode, size_format = (b"U", "<B") if len(content) < 256 else (b"T", "<i")
        return self.write(opcode + struct.pack(size_format, len(content)) + content)


def encode_pickle(value, protocol):
    if protocol != "python2":
        return pickle.dumps(value, protocol)
    file = io.BytesIO()
    Python2Pickler(file, 2).dump(value)
    return file.getvalue().replace(b"numpy._core", b"numpy.core")


def encode_npz(arrays, protocol=4):
    """Return a `.npz` file whose object arrays are pickled with `protocol`."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                if array.dtype.hasobject:
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(member, header)
                    member.write(encode_pickle(array, protocol))
                else:
                    np.save(member, array)
    return file.getvalue()


def encode_tar(files, links=None):
    """Return a `.tar.gz` file with the contents `files` and the symbolic `links`, by name."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return file.getvalue()


def encode_zip(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()
