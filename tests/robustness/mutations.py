"""File mutations. Each is a description and a function that returns the new bytes, or None to delete the file."""

import io
import json
import math
import struct
import zipfile
from functools import partial, reduce
from operator import getitem

import gguf
import numpy as np

_BYTE_MUTATION_COUNT = 80  # per file
_UNPRINTABLE_TEXT = "\x1b[2J\n\0é" + "long " * 2000
_BOUNDARY_INTEGERS = (0, 1, 2, 3, 2**16 + 1, 2**24 - 1, 2**31 - 1, 2**32 - 1, 2**63, -1)
_BOUNDARY_FLOATS = (math.nan, math.inf, -1.0, 0.0, 1e-300, 1e-29, 1.0000001, 9e29, 3e38, 1e300)
_MISSING = object()


def generate_mutations(name, data, rng):
    yield "removed", lambda: None
    yield "emptied", bytes
    header = len(data)
    if data.startswith(b"GGUF"):
        file = GgufFile(name)
        header = len(data) - len(file.data)
        yield from file.generate_mutations(rng)
    elif data.startswith(b"PK"):
        yield from _generate_archive_mutations(data, rng)
    elif name.suffix == ".safetensors":
        header = 8 + int.from_bytes(data[:8], "little")
        yield from _generate_safetensors_mutations(json.loads(data[8:header]), data[header:], rng)
    elif data[:2] in (b'{"', b"{\n", b"[{"):
        yield from _generate_json_mutations(json.loads(data), lambda value: json.dumps(value).encode(), rng)
        yield "deeply nested", lambda: b"[" * 100_000
    for _ in range(min(_BYTE_MUTATION_COUNT, len(data) // 8)):
        yield _make_byte_mutation(data, header if rng.random() < 0.85 else len(data), rng)


def _make_byte_mutation(data, end, rng):
    offset = rng.randrange(end)
    removed_length, new = rng.choice(
        [
            (1, bytes([data[offset] ^ 1 << rng.randrange(8)])),
            (1, rng.randbytes(1)),
            (8, rng.randbytes(8)),
            (4, b"\xff" * 4),
            (4096, bytes(4096)),
            (rng.randint(1, 40), b""),
            (0, rng.randbytes(rng.randint(1, 40))),
            (len(data), b""),
        ]
    )
    return (
        f"{removed_length} bytes at {offset} become {new[:8].hex() or 'none'}",
        lambda: data[:offset] + new + data[offset + removed_length :],
    )


def _generate_replacements(value):
    """Yield invalid and boundary values to substitute for `value`."""
    yield from (_MISSING, "", _UNPRINTABLE_TEXT, True, [], ["a"], [1, 2], 7, 0.5)
    if type(value) is bool:
        yield not value
    elif type(value) is int:
        yield from (*_BOUNDARY_INTEGERS, value - 1, value + 1, value * 2, value // 2, math.nan)
    elif type(value) is float:
        yield from (*_BOUNDARY_FLOATS, 2**63)
    elif type(value) is str:
        yield from (value[:-1], value.upper(), "../" + value)
    elif type(value) is list and value:
        yield from (value[:-1], value[1:], value * 2, value[::-1], value[:1] * len(value))


def _describe_value(value):
    return "missing" if value is _MISSING else ascii(value)[:40]


# JSON


def _generate_json_mutations(root, encode, rng, path=()):
    value = reduce(getitem, path, root)
    extremes = (None, {}, {"a": {}}, "\ud800", "(.*)*(.*)*!", 10**400)
    for replacement in (*_generate_replacements(value), *extremes)[not path :]:
        yield (
            f"{list(path)} is {_describe_value(replacement)}",
            lambda replacement=replacement: encode(_replace_at_path(root, path, replacement)),
        )
    keys = list(value) if type(value) is dict else range(len(value)) if type(value) is list else ()
    for key in keys if len(keys) <= 24 else rng.sample(keys, 2):  # for example, a vocabulary
        yield from _generate_json_mutations(root, encode, rng, (*path, key))
    for key in rng.sample(keys, 1) if type(value) is dict and value else ():
        for name in ("", _UNPRINTABLE_TEXT, "\ud800", "(.*)*(.*)*!"):
            renamed = {name if existing_key == key else existing_key: item for existing_key, item in value.items()}
            yield (
                f"{[*path, key]} is named {_describe_value(name)}",
                lambda new=renamed: encode(_replace_at_path(root, path, new)),
            )


def _replace_at_path(root, path, value):
    if not path:
        return value
    copy = root.copy()
    copy[path[0]] = _replace_at_path(root[path[0]], path[1:], value)
    if copy[path[0]] is _MISSING:
        del copy[path[0]]
    return copy


# Tensors


def _generate_shapes(shape):
    yield from ((), shape[::-1], (1, *shape), (*shape, 1), shape[:1], shape[-1:], (1,) * len(shape), (*shape, 1, 1, 2))
    for axis, size in enumerate(shape):
        for replacement in (0, 1, size - 1, size // 2, size + 32, 2**31, 2**63 + 32):
            yield (*shape[:axis], replacement, *shape[axis + 1 :])


def _generate_data_mutations(data, start, size, rng):
    """Bytes of 0xFF are NaN in every float type, and 0x7B is near the maximum."""
    random_offset = start + rng.randrange(0, size, 4)
    for description, offset, new in (
        ("is NaN", start, b"\xff" * size),
        ("starts with NaN", start, b"\xff" * 4),
        ("has a NaN", random_offset, b"\xff" * 4),
        ("has an infinity", random_offset, struct.pack("<f", math.inf)),
        ("is huge", start, b"\x7b" * size),
        ("is zero", start, bytes(size)),
        ("is noise", start, rng.randbytes(min(size, 4096))),
    ):
        yield description, lambda offset=offset, new=new: data[:offset] + new + data[offset + len(new) :]


def _generate_safetensors_mutations(header, data, rng):
    def serialize_file(header, data=data):
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data

    yield from _generate_json_mutations(header, serialize_file, rng)
    header_bytes = serialize_file(header, b"")
    for name in _select_tensor_names(header.keys() - {"__metadata__"}):
        start, end = header[name]["data_offsets"]
        yield f"{name} is missing", lambda name=name: serialize_file(_replace_at_path(header, [name], _MISSING))
        for shape in _generate_shapes(header[name]["shape"]):
            entry = header[name] | {"shape": shape, "data_offsets": [start, start + 4 * math.prod(shape)]}
            yield f"{name} has shape {shape}", partial(serialize_file, header | {name: entry})
        for description, mutate_data in _generate_data_mutations(data, start, end - start, rng):
            yield f"{name} {description}", lambda mutate_data=mutate_data: header_bytes + mutate_data()


def _select_tensor_names(names):
    """Omit layers 1 to 3, which layer 0 represents."""
    return sorted(name for name in names if not any(f"{stem}.{n}." in name for stem in "ks" for n in "123"))


# GGUF


class GgufFile:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")]
        self.values = {field.name: field.contents() for field in fields}
        self.keys = {field.name: b"".join(part.tobytes() for part in field.parts[2:]) for field in fields}
        self.sizes = {tensor.name: tensor.n_bytes for tensor in reader.tensors}
        self.tensors = {
            tensor.name: (tuple(tensor.shape.tolist()), int(tensor.tensor_type), int(tensor.field.parts[-1][0]))
            for tensor in reader.tensors
        }
        self.data = reader.data[reader.data_offset :].tobytes()

    def serialize_file(self, keys=(), tensors=(), counts=None, data=None):
        keys = [_pack_string(key) + value for key, value in (self.keys | dict(keys)).items() if value]
        entries = [
            _pack_string(name) + struct.pack(f"<I{len(entry[0])}QIQ", len(entry[0]), *entry[0], *entry[1:])
            for name, entry in (self.tensors | dict(tensors)).items()
            if entry
        ]
        header = b"".join([b"GGUF", struct.pack("<IQQ", 3, *(counts or (len(entries), len(keys)))), *keys, *entries])
        return header + bytes(-len(header) % 32) + (data() if data else self.data)

    def generate_mutations(self, rng):
        for count in (0, 1, 1000, 2**31, 2**64 - 1):
            yield f"{count} tensors", partial(self.serialize_file, counts=(count, len(self.keys)))
            yield f"{count} keys", partial(self.serialize_file, counts=(len(self.tensors), count))
        for key in self.keys:
            yield from self._generate_key_mutations(key, self.values[key], rng)
        for name in _select_tensor_names(self.tensors):
            yield from self._generate_tensor_mutations(name, rng)

    def _generate_key_mutations(self, key, value, rng):
        def make_mutation(replacement):
            return lambda: self.serialize_file(keys={key: _pack_value(replacement)})

        for replacement in _generate_replacements(value):
            yield f"{key} is {_describe_value(replacement)}", make_mutation(replacement)
        if type(value) is list:
            for count in (len(value) + 1, 2**31, 2**61, 2**64 - 1):
                field_bytes = self.keys[key][:8] + struct.pack("<Q", count) + self.keys[key][16:]
                yield f"{key} counts {count}", partial(self.serialize_file, keys={key: field_bytes})
            for index in sorted({0, rng.randrange(len(value)), len(value) - 1}):
                for replacement in (
                    item
                    for item in (*_generate_replacements(value[index]), value[index - 1])
                    if type(item) is type(value[index])
                ):
                    yield (
                        f"{key}[{index}] is {_describe_value(replacement)}",
                        make_mutation(_replace_at_path(value, [index], replacement)),
                    )

    def _generate_tensor_mutations(self, name, rng):
        shape, type_id, offset = entry = self.tensors[name]
        replacements = [None, *((field, type_id, offset) for field in _generate_shapes(shape))]
        replacements += [(shape, field, offset) for field in (0, 1, 2, 8, 30, *rng.sample(range(44), 3), 2**32 - 1)]
        replacements += [(shape, type_id, field) for field in (0, offset + 1, offset + 32, len(self.data), 2**64 - 32)]
        for replacement in replacements:
            yield f"{name} is {replacement}", partial(self.serialize_file, tensors={name: replacement})
        for new in (name.replace("_q.", "_qkv."), name.replace(".weight", ".bias"), name[:-1], "v." + name):
            yield f"{name} is named {new}", partial(self.serialize_file, tensors={name: None} | {new: entry})
        for description, mutate_data in _generate_data_mutations(self.data, offset, self.sizes[name], rng):
            yield f"{name} {description}", partial(self.serialize_file, data=mutate_data)


def _pack_string(text):
    return struct.pack("<Q", len(data := text.encode())) + data


def _pack_value(value):
    """Serialize `value` after its type id, using the narrowest common GGUF type that can represent it."""
    if value is _MISSING:
        return None
    items = value if type(value) is list else [value]
    if items and type(items[0]) is str:
        type_id = 8
        data = b"".join(map(_pack_string, items))
    else:
        type_id, struct_format = _select_number_type(items)
        data = struct.pack(f"<{len(items)}{struct_format}", *items)
    return (struct.pack("<IIQ", 9, type_id, len(items)) if items is value else struct.pack("<I", type_id)) + data


def _select_number_type(items):
    if any(type(item) is float for item in items):
        return (12, "d") if any(item in (1e300, 1e-300) for item in items) else (6, "f")
    if items and type(items[0]) is bool:
        return 7, "?"
    return (5, "i") if all(item < 2**31 for item in items) else (10, "Q")


# NumPy archives, with valid checksums


def _generate_archive_mutations(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def serialize_file(name, member, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
            for member_name, contents in (members | {name: member}).items():
                if contents is not None:
                    archive.writestr(member_name, contents)
        return buffer.getvalue()

    def serialize_with_array(name, array):
        np.save(buffer := io.BytesIO(), array)
        return serialize_file(name, buffer.getvalue())

    for name, member in members.items():
        array = np.load(io.BytesIO(member))
        yield f"{name} is missing", partial(serialize_file, name, None)
        yield f"{name} is a zip bomb", lambda name=name: serialize_file(name, bytes(1 << 24), zipfile.ZIP_DEFLATED)
        for shape in _generate_shapes(array.shape):
            array_header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), array_header)
            yield f"{name} has shape {shape}", partial(serialize_file, name, buffer.getvalue() + array.tobytes())
        for description, mutate in (_make_byte_mutation(member, 128, rng) for _ in range(8)):
            yield f"in {name}, {description}", lambda name=name, mutate=mutate: serialize_file(name, mutate())
        if name == "header.npy":
            yield from _generate_json_mutations(
                json.loads(array.item()), lambda new: serialize_with_array("header.npy", json.dumps(new)), rng
            )
            continue
        for dtype in ("f2", "f8", ">f4", "i4", "u8", "c8", "?", "U3", "O"):
            yield (
                f"{name} is of type {dtype}",
                partial(serialize_with_array, name, abs(np.nan_to_num(array)).astype(dtype)),
            )
        for value in (math.nan, math.inf, -1.0, 3e38):
            yield f"{name} is all {value}", partial(serialize_with_array, name, np.full(array.shape, value, np.float32))
