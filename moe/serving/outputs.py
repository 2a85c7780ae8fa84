"""The outputs of one request on one engine. Text is buffered here, so an engine never waits for a slow client."""

import asyncio
from collections.abc import Sequence

import msgspec
import numpy as np

from moe.inference.messages import INVALID_LOGITS_MESSAGE, INVALID_TOKEN_ID, EngineCoreRequest, RoutingTrace
from moe.serving.engine_client import EngineClient
from moe.tokenization.detokenizer import IncrementalDetokenizer


class RoutingOutput(msgspec.Struct):
    """The `routing` object of a choice. `experts` and `weights` have the shape `[tokens, layers, top_k]`."""

    layers: tuple[int, ...]
    tokens: list[int]
    experts: list[list[list[int]]]
    weights: list[list[list[float]]]


class CompletionOutput:
    """The output of one sequence, which is one choice of the response. It implements `OutputListener`.

    Attributes:
        engine_request: The request that the engine runs for this sequence.
        token_ids: The output tokens so far.
        finish_reason: "stop" or "length", or None while the sequence is unfinished.
    """

    def __init__(self, parent: "RequestOutput", engine_request: EngineCoreRequest, stop_strings: Sequence[str]) -> None:
        self.engine_request = engine_request
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self._parent = parent
        self._detokenizer = IncrementalDetokenizer(
            parent.engine.tokenizer, stop_strings, engine_request.prompt_token_ids
        )
        self._unsent_text_deltas: list[str] = []
        self._topk_ids = bytearray()
        self._topk_weights = bytearray()

    @property
    def response_started(self) -> bool:
        return self._parent.response_started

    def add_token(self, token_id: int) -> None:
        """Detokenizes `token_id`, and finishes the sequence at an EOS token, a stop string or `max_tokens`."""
        if token_id == INVALID_TOKEN_ID:
            self._parent.engine.remove_request(self.engine_request.request_id, is_finished_in_engine=True)
            self.report_failure(INVALID_LOGITS_MESSAGE)
            return
        self.token_ids.append(token_id)
        text_delta = self._detokenizer.add_token(token_id)
        has_reached_max_tokens = len(self.token_ids) == self.engine_request.max_tokens
        if self._detokenizer.is_finished:
            self.finish_reason = "stop"
        elif has_reached_max_tokens:
            self.finish_reason = "length"
            text_delta += self._detokenizer.add_token(None)
        if self.finish_reason:
            engine = self._parent.engine
            # The engine does not check stop strings, so a sequence that ends at one must be aborted there.
            is_finished_in_engine = has_reached_max_tokens or token_id in engine.tokenizer.eos_token_ids
            engine.remove_request(self.engine_request.request_id, is_finished_in_engine=is_finished_in_engine)
        if text_delta:
            self._unsent_text_deltas.append(text_delta)
        if self.finish_reason or (text_delta and self._parent.is_streaming):
            self._parent.updated_event.set()

    def add_routing_trace(self, trace: RoutingTrace) -> None:
        self._topk_ids += trace.topk_ids
        self._topk_weights += trace.topk_weights

    def report_failure(self, reason: str) -> None:
        self._parent.failure_reason = reason
        self._parent.updated_event.set()

    def has_unsent_text(self) -> bool:
        return bool(self._unsent_text_deltas)

    def pop_unsent_text(self) -> str:
        """Returns the text that was generated since the previous call."""
        text = "".join(self._unsent_text_deltas)
        self._unsent_text_deltas.clear()
        return text

    def build_routing_output(self) -> RoutingOutput:
        """Returns the routing of the prompt and of all output tokens except the last, which is not a model input."""
        info = self._parent.engine.info
        token_ids = [*self.engine_request.prompt_token_ids, *self.token_ids[:-1]]
        shape = (len(token_ids), len(info.moe_layers), info.top_k)
        topk_ids_TLK = np.frombuffer(self._topk_ids, np.int32).reshape(shape)
        topk_weights_TLK = np.frombuffer(self._topk_weights, np.float32).reshape(shape)
        return RoutingOutput(
            layers=info.moe_layers,
            tokens=token_ids,
            experts=topk_ids_TLK.tolist(),
            weights=topk_weights_TLK.astype(float).round(6).tolist(),
        )


class RequestOutput:
    """The outputs of all sequences of one request. The constructor submits them; call `release_sequences` at the end.

    Attributes:
        engine: The engine that runs the sequences.
        completions: The output of each sequence, in the order of `engine_requests`.
        updated_event: Set when a sequence fails or finishes, or has new text to stream.
        response_started: Whether the response is committed to `engine`, so that it cannot be retried on the fallback.
        failure_reason: Why the engine cannot finish the request, or "".
    """

    def __init__(
        self,
        engine: EngineClient,
        engine_requests: Sequence[EngineCoreRequest],
        stop_strings: Sequence[str] = (),
        *,
        is_streaming: bool = False,
    ) -> None:
        self.engine = engine
        self.is_streaming = is_streaming
        self.updated_event = asyncio.Event()
        self.response_started = False
        self.failure_reason = ""
        self.completions = [CompletionOutput(self, request, stop_strings) for request in engine_requests]
        for completion in self.completions:
            engine.add_request(completion.engine_request, completion)

    def is_finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    async def wait_for_update(self) -> None:
        """Waits until the request has failed or finished or, if it is streaming, until any sequence is updated."""
        while True:
            await self.updated_event.wait()
            self.updated_event.clear()
            if self.is_streaming or self.failure_reason or self.is_finished():
                return

    def release_sequences(self) -> None:
        """Aborts the unfinished sequences, and discards all outputs."""
        for completion in self.completions:
            self.engine.remove_request(completion.engine_request.request_id)
        self.completions = []  # breaks a reference cycle, which would otherwise last until a garbage collection
