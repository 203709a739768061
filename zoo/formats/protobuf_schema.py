"""Builds protobuf message classes from a table at run time, so that nothing needs ``protoc``."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(messages: Mapping[str, str], enums: Mapping[str, str]) -> dict[str, Any]:
    """Build a class for each message.

    A message is fields, "[number] name type[[]] [= default]", joined by semicolons. Numbers matter only in
    binary files. An enum is its value names, which count from 0.
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", package="caffe", syntax="proto2")
    for name, values in enums.items():
        # Value names share their enum's parent scope and some occur twice, so each enum gets a parent.
        enum = file.message_type.add(name=name).enum_type.add(name="Values")
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, entries in messages.items():
        fields = [_field(entry, place, messages, enums) for place, entry in enumerate(entries.split(";"), 1)]
        file.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()  # Private, so that a user's own caffe_pb2 cannot clash.
    pool.Add(file)
    find = pool.FindMessageTypeByName
    return {name: message_factory.GetMessageClass(find(f"caffe.{name}")) for name in messages}


def enum_name(message: Any, field: str) -> str:
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def _field(entry: str, place: int, messages: Mapping[str, str], enums: Mapping[str, str]) -> _Field:
    parts = re.fullmatch(r"\s*(\d+ )?(\w+) (\w+)(\[\])?(?: = (.*))?", entry)
    assert parts, entry
    number, name, kind, repeated, default = parts.groups()
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    field = _Field(name=name, number=int(number or place), label=label, default_value=default)
    if kind in messages:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{kind}"
    elif kind in enums:
        field.type, field.type_name = _Field.TYPE_ENUM, f".caffe.{kind}.Values"
    else:
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    return field
