"""Decode datums and encode results: as protobuf for the Tinker SDK, and as JSON for xorl-client."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from isograd.core.errors import InputError, located, require
from isograd.sampling.settings import Sample
from isograd.sequences.example import integers
from isograd.server.requests import Address, XorlForward, parse

_DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
_MAX_INPUTS = 16
_MAX_PROTO_ADDRESS_BYTES = 160  # a model id of 128 characters, a number, and their tags


@dataclass(frozen=True)
class Datum:
    """Holds one sequence as a client sent it."""

    input_ids: np.ndarray
    arrays: dict[str, np.ndarray]  # its `loss_fn_inputs`
    target_spans: Sequence[tuple[int, bool]] = ()  # its provenance: each run of targets' length, and if it was sampled


@dataclass(frozen=True)
class ForwardRequest:
    """Holds a decoded `forward` or `forward_backward` call, whichever client sent it."""

    data: list[Datum]
    loss_fn: str
    options: dict[str, Any]
    custom: bool = False  # it is the backward half of the SDK's `forward_backward_custom`


class _TokenBudget:
    """Counts a request's tokens as it is read. A sparse tensor is counted before it is expanded."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, Counter[str]()

    def take(self, name: str, count: int) -> None:
        """Count more values of the input `name`, and raise an error past the limit. Each input has the whole limit."""
        self._used[name] += count
        require(
            self._used[name] <= self._limit,
            f"the call holds over {self._limit} tokens, the server's --max-tokens. Send several calls: they give the "
            "same step",
        )
        require(len(self._used) <= _MAX_INPUTS, "the call has too many different loss_fn_inputs")


def _read_data(items: Sequence[Any], reader: Callable[[Any, _TokenBudget], Datum], max_tokens: int) -> list[Datum]:
    data, budget = [], _TokenBudget(max_tokens)
    for index, item in enumerate(items):
        with located(f"datum {index}"):
            datum = reader(item, budget)
            require(len(datum.input_ids), "model_input is empty")
            budget.take("model_input", len(datum.input_ids))
        data.append(datum)
    return data


def address_from_start(start: bytes, protobuf: bool) -> Address | None:
    """Read the model id and request number from the first bytes of a body. Both clients put them first."""
    with suppress(ValueError):  # an id or a number that no request can have
        return _address_from_proto_start(start) if protobuf else _address_from_json_start(start)
    return None


def _address_from_proto_start(start: bytes) -> Address | None:
    for length in range(min(len(start), _MAX_PROTO_ADDRESS_BYTES), 0, -1):
        with suppress(DecodeError):  # until the cut falls between two fields
            request = pb.ForwardBackwardRequest.FromString(start[:length])
            return Address(model_id=request.model_id, seq_id=request.seq_id or None)
    return None


def _address_from_json_start(start: bytes) -> Address | None:
    model_id = re.search(rb'"model_id"\s*:\s*"([^"]*)"', start)
    seq_id = re.search(rb'"seq_id"\s*:\s*(\d+)\s*[,}]', start)
    if model_id is None:
        return None
    return Address(model_id=model_id[1].decode(), seq_id=int(seq_id[1]) if seq_id else None)


def parse_proto(body: bytes) -> Any:
    """Parse the SDK's `ForwardBackwardRequest`, leaving its tensors as bytes."""
    try:
        return pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("the body is not a ForwardBackwardRequest in protobuf") from None


def request_from_proto(request: Any, custom: bool, max_tokens: int) -> ForwardRequest:
    """Decode and check the tensors of a message that `parse_proto` has returned."""
    require(not request.head_losses, "this server has no extra heads, so it takes no head_losses")
    options = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        options[name] = value.text if value.HasField("text") else value.number
    return ForwardRequest(_read_data(request.data, _datum_from_proto, max_tokens), request.loss_fn, options, custom)


def _datum_from_proto(datum: Any, budget: _TokenBudget) -> Datum:
    require(all(chunk.HasField("encoded_text") for chunk in datum.model_input), "this server takes text tokens only")
    ids = _from_bytes("model_input", b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), np.int32)
    arrays = {name: _array_from_proto(name, tensor, budget) for name, tensor in datum.loss_fn_inputs.items()}
    spans = [
        (span.sampled_tokens.length, True) if span.HasField("sampled_tokens") else (span.prompt_tokens.length, False)
        for span in datum.loss_fn_input_spans
    ]
    return Datum(ids.astype(np.int64), arrays, spans)


def _from_bytes(name: str, raw: bytes, dtype: Any) -> np.ndarray:
    require(len(raw) % np.dtype(dtype).itemsize == 0, f"{name} has a broken length of {len(raw)} bytes")
    return np.frombuffer(raw, dtype)


def _reshaped(name: str, values: np.ndarray, shape: Any) -> np.ndarray:
    try:
        return values.reshape(shape) if shape else values
    except (ValueError, TypeError):
        raise InputError(f"{name} has {values.size} values, which do not fit its shape") from None


def _array_from_proto(name: str, tensor: Any, budget: _TokenBudget) -> np.ndarray:
    require(tensor.dtype in _DTYPES, f"{name} must be float32, int64 or int32")
    dtype, shape = _DTYPES[tensor.dtype], tuple(tensor.shape)
    if not tensor.HasField("sparse_csr"):
        values = _from_bytes(name, tensor.dense, dtype)
        budget.take(name, len(values))
        return _reshaped(name, values, shape)
    require(len(shape) == 2 and min(shape) > 0, f"sparse {name} needs two dimensions")
    budget.take(name, math.prod(shape))
    sparse = tensor.sparse_csr
    values = _from_bytes(name, sparse.values, dtype)
    starts, columns = (_from_bytes(name, raw, np.int64) for raw in (sparse.crow_indices, sparse.col_indices))
    rows_fit = len(starts) == shape[0] + 1 and starts[0] == 0 and (starts[:-1] <= starts[1:]).all()
    columns_fit = ((columns >= 0) & (columns < shape[1])).all()
    require(rows_fit and columns_fit and starts[-1] == len(values) == len(columns), f"sparse {name} has broken indices")
    dense = np.zeros(shape, dtype)
    dense[np.repeat(np.arange(shape[0]), np.diff(starts)), columns] = values
    return dense


def request_from_json(body: bytes, max_tokens: int) -> ForwardRequest:
    """Decode and check xorl-client's request."""
    call = parse(XorlForward, body).call
    return ForwardRequest(_read_data(call.data, _datum_from_json, max_tokens), call.loss_fn, call.loss_fn_params or {})


def _datum_from_json(datum: Any, budget: _TokenBudget) -> Datum:
    has_both_keys = isinstance(datum, dict) and datum.keys() == {"model_input", "loss_fn_inputs"}
    is_complete = has_both_keys and all(isinstance(part, dict) for part in datum.values())
    require(is_complete, "it needs model_input and loss_fn_inputs, and no more")
    arrays = {}
    for name, tensor in datum["loss_fn_inputs"].items():
        tensor = tensor if isinstance(tensor, dict) else {"data": tensor}
        try:
            values = np.asarray(tensor.get("data"))
        except ValueError:
            values = np.asarray(None)
        require(values.dtype.kind in "biuf", f"{name} must be a list of numbers")
        budget.take(name, values.size)
        arrays[name] = _reshaped(name, values, tensor.get("shape"))
    return Datum(integers("model_input.input_ids", datum["model_input"].get("input_ids")), arrays)


def outputs_as_proto(logprobs: Sequence[np.ndarray], metrics: dict[str, float]) -> bytes:
    """Encode a call's result for the SDK. Neighbouring datums with the same trailing shape share a record."""
    message = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=metrics)
    for trailing_shape, group in groupby(logprobs, key=lambda array: array.shape[1:]):
        raw = [array.astype(np.float32).tobytes() for array in group]
        offsets = np.cumsum([0, *map(len, raw)], dtype=np.int64).tobytes()
        tensor = pb.BatchedTensor(
            data=b"".join(raw), offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=trailing_shape
        )
        message.loss_fn_outputs.append(pb.ArrayRecord(fields={"logprobs": tensor}, num_datums=len(raw)))
    return message.SerializeToString()


def outputs_as_json(logprobs: Sequence[np.ndarray], metrics: dict[str, float]) -> dict[str, Any]:
    """Encode a call's result for xorl-client."""
    tensors = [{"data": array.ravel().tolist(), "dtype": "float32", "shape": array.shape} for array in logprobs]
    outputs = [{"logprobs": tensor} for tensor in tensors]
    return {"loss_fn_output_type": "ArrayRecord", "loss_fn_outputs": outputs, "metrics": metrics}


def samples_as_proto(samples: Sequence[Sample], prompt_logprobs: np.ndarray | None) -> bytes:
    """Encode the result of a sampling request."""
    message = pb.SampleResponse()
    for sample in samples:
        message.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if sample.stopped else pb.STOP_REASON_LENGTH,
            tokens=np.array(sample.tokens, np.int32).tobytes(),
            logprobs=np.array(sample.logprobs, np.float32).tobytes(),
        )
    if prompt_logprobs is not None:
        message.prompt_logprobs = prompt_logprobs.astype(np.float32).tobytes()
    return message.SerializeToString()
