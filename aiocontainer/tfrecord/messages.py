"""Example and SequenceExample through protobuf. Importing this imports protobuf, so do it late."""

from typing import Any

from google.protobuf.message import DecodeError

from ..arrays.messages import message_classes
from ..errors import FormatError

_CLASSES = message_classes("""
syntax = "proto3";
message BytesList { repeated bytes value = 1; }
message FloatList { repeated float value = 1; }
message Int64List { repeated int64 value = 1; }
message Feature { oneof kind { BytesList bytes_list = 1; FloatList float_list = 2; Int64List int64_list = 3; } }
message Features { map<string, Feature> feature = 1; }
message FeatureList { repeated Feature feature = 1; }
message FeatureLists { map<string, FeatureList> feature_list = 1; }
message Example { Features context = 1; }
message SequenceExample { Features context = 1; FeatureLists feature_lists = 2; }
""")
#: An Example is a SequenceExample with no feature lists.
Example, SequenceExample = _CLASSES["Example"], _CLASSES["SequenceExample"]


def parse(record: bytes, sequence: bool) -> Any:
    try:
        return (SequenceExample if sequence else Example).FromString(record)
    except DecodeError, UnicodeDecodeError:
        raise FormatError("the record is not a valid Example") from None


def usual_form(record: bytes, sequence: bool) -> bytes:
    """The same Example as protobuf writes it, which is the only encoding that the kernel reads."""
    message = parse(record, sequence)
    message.DiscardUnknownFields()
    return bytes(message.SerializeToString())
