"""A record and one flat array, as a Flower message and as the objects in which Flower sends it.

Flower spends two requests on each array, so weights travel as one.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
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
from numpy.typing import NDArray

CHUNK_BYTES = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
_FRAME_OBJECTS = 5  # the message, its content, two records and the array, beside the array's chunks
_WIRE_TYPE = np.dtype("<f4")


@dataclass(frozen=True)
class Envelope:
    record: bytes
    values: NDArray[np.float32] | None = None

    def content(self) -> RecordDict:
        content = RecordDict({"record": ConfigRecord({"json": self.record})})
        if self.values is not None:
            data = self.values.astype(_WIRE_TYPE, copy=False).tobytes()
            content["weights"] = ArrayRecord({"flat": Array("float32", self.values.shape, "raw", data)})
        return content


def object_limit(values: int) -> int:
    """How many objects a message with this many values can need."""
    return _FRAME_OBJECTS + -(-values * _WIRE_TYPE.itemsize // CHUNK_BYTES)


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
        return Envelope(
            record, np.frombuffer(message.content.array_records["weights"]["flat"].data, _WIRE_TYPE)
        )
    except Exception:
        raise ValueError("a malformed message") from None
