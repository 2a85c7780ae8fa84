"""The inputs and outputs of the engine, as records that can be sent between processes."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

INVALID_TOKEN_ID = -1  # replaces the sampled token if the logits define no distribution, and ends the sequence
INVALID_LOGITS_MESSAGE = "the model's logits are NaN or infinite"


class EngineMessage(msgspec.Struct, tag=True, array_like=True):
    """The base of all messages. A message is encoded as an array of its class name and its fields."""


class EngineCoreRequest(EngineMessage):
    """A request to generate one sequence from a tokenized prompt."""

    request_id: int
    prompt_token_ids: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    return_routing: bool = False
    cache_salt: bytes = b""  # only requests with equal salts share prefix-cache entries


class AbortRequest(EngineMessage):
    """A command to remove an unfinished request from the engine."""

    request_id: int


class EngineInfo(EngineMessage):
    """The model properties, limits and warm-up timings of an engine that is ready."""

    serialized_tokenizer: Mapping[str, object]
    vocab_size: int
    max_model_len: int  # the smaller of the model's context length and the KV cache size
    max_num_seqs: int
    moe_layers: tuple[int, ...]  # the indices of the layers that have experts
    top_k: int  # the number of experts per token in each MoE layer
    max_step_seconds: float  # the duration of the largest step
    max_heartbeat_gap_seconds: float  # the longest interval between heartbeats in the largest step
    fingerprint: str = ""  # the stored model's hash, which must be unchanged when the engine restarts


class RoutingTrace(NamedTuple):
    """The routing of one request's tokens in one step. Both arrays have the shape `[tokens, moe_layers, top_k]`."""

    request_id: int
    topk_ids: bytes  # int32; -1 for a dropped assignment
    topk_weights: bytes  # float32


class EngineCoreOutputs(EngineMessage):
    """The results and timings of one engine step."""

    start_time: float  # from `time.monotonic`, which all processes share
    forward_seconds: float
    sampling_seconds: float
    started_requests: list[tuple[int, int]]  # (request id, prefix-cache hit length) of each newly scheduled request
    new_tokens: list[tuple[int, int]]  # (request id, token id)
    routing_traces: list[RoutingTrace]
    tokens_per_expert: bytes  # int32 [moe_layers, experts]
    rebalance_count: int  # the number of layers whose expert placement changed
