"""Makes protobuf classes from `.proto` text, with no compiler, in a pool of their own.

In the default pool they would clash with TensorFlow's or Caffe2's. The text is a subset of the language: flat
messages of fields, with `oneof`, `map` and `[packed = true]`.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_PACKAGE = "aiocontainer"
_MESSAGE = re.compile(r"message (\w+) \{((?:[^{}]|\{[^{}]*\})*)\}")
_STATEMENT = re.compile(
    r"oneof (?P<oneof>\w+) \{|(?P<end>\})|(?:(?P<label>optional|required|repeated) )?"
    r"(?:map<(?P<key>\w+), (?P<value>\w+)>|(?P<type>\w+)) (?P<name>\w+) = (?P<number>\d+)"
    r"(?P<packed> \[packed = true\])?;"
)


def message_classes(text: str) -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE)
    file.syntax = "proto3" if 'syntax = "proto3";' in text else "proto2"
    for name, body in _MESSAGE.findall(text):
        _describe(file.message_type.add(name=name), body)
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(each) for name, each in described.message_types_by_name.items()}


def _describe(message: descriptor_pb2.DescriptorProto, body: str) -> None:
    in_oneof = False
    for statement in _STATEMENT.finditer(body):
        if not statement["name"]:
            if in_oneof := bool(statement["oneof"]):
                message.oneof_decl.add(name=statement["oneof"])
            continue
        kind, label = statement["type"], statement["label"] or "optional"
        if statement["key"]:
            entry = message.nested_type.add(name=statement["name"].title().replace("_", "") + "Entry")
            entry.options.map_entry = True
            _describe(entry, f"{statement['key']} key = 1; {statement['value']} value = 2;")
            kind, label = f"{message.name}.{entry.name}", "repeated"
        field = message.field.add(name=statement["name"], number=int(statement["number"]))
        field.label = _Field.Label.Value(f"LABEL_{label.upper()}")
        if kind.islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
        if statement["packed"]:
            field.options.packed = True
        if in_oneof:
            field.oneof_index = len(message.oneof_decl) - 1
