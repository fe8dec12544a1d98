"""A record and one flat array, as a Flower message and as the objects in which Flower sends it.

Flower spends two requests on each array, so weights travel as one.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_body,
    get_object_tree,
    get_object_type_from_object_content,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from torch import Tensor

from fedct.core.hardware import precision_name
from fedct.federation.weights import raw_bytes

CHUNK_BYTES = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
_FRAME_OBJECTS = 5  # the message, its content, two records and the array, beside the array's chunks
_WIRE_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Envelope:
    record: bytes
    values: Tensor | None = None  # flat, on the CPU

    def content(self) -> RecordDict:
        content = RecordDict({"record": ConfigRecord({"json": self.record})})
        if self.values is not None:
            kind, data = precision_name(self.values.dtype), raw_bytes(self.values).tobytes()
            content["weights"] = ArrayRecord({"flat": Array(kind, (len(self.values),), "raw", data)})
        return content


def object_limit(values: int) -> int:
    """How many objects a message with this many values can need."""
    return _FRAME_OBJECTS + -(-values * torch.float32.itemsize // CHUNK_BYTES)


def object_ids(tree: ObjectTree) -> list[str]:
    return [node.object_id for node in iterate_object_tree(tree)]


def split(*messages: Message) -> tuple[list[ObjectTree], dict[str, InflatableObject]]:
    """Give each message its id, and return their trees and objects. Shared content is hashed once."""
    objects: dict[str, InflatableObject] = {}
    with no_object_id_recompute():
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            objects |= get_all_nested_objects(message)
        return [get_object_tree(message) for message in messages], objects


def join(tree: ObjectTree, fetch: Callable[[str], bytes], max_objects: int) -> Envelope:
    """Reassemble a message. Whatever is wrong with it, the error is a ValueError that quotes nothing."""
    ids = object_ids(tree)
    if len(ids) > max_objects:
        raise ValueError("a message that is too large")
    contents = {object_id: fetch(object_id) for object_id in ids}
    try:
        # An array may name one chunk many times, so a small message could unfold into a huge one.
        chunks = sum(
            len(json.loads(get_object_body(content, Array))["arraychunk_ids"])
            for content in contents.values()
            if get_object_type_from_object_content(content) == Array.__qualname__
        )
        message = inflate_object_from_contents(tree.object_id, contents) if chunks <= max_objects else None
        if not isinstance(message, Message):
            raise TypeError
        record = message.content.config_records["record"]["json"]
        if not isinstance(record, bytes):
            raise TypeError
        if "weights" not in message.content:
            return Envelope(record)
        contents.clear()
        array = message.content.array_records["weights"]["flat"]
        return Envelope(
            record, torch.tensor(np.frombuffer(array.data, np.uint8)).view(_WIRE_TYPES[array.dtype])
        )
    except Exception:
        raise ValueError("a malformed message") from None
