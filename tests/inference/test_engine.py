"""The engine, run in this process and compared with `moe.generate_ids` and the uncached forward pass."""

import contextlib
import time

import jax
import jax.monitoring
import numpy as np
import pytest

import moe
from moe.inference import rebalancer
from moe.inference.config import EngineConfig
from moe.inference.engine import Engine
from moe.inference.messages import INVALID_TOKEN_ID, EngineCoreRequest
from tests.helpers import make_random_model

EOS_TOKEN_ID = 256


@pytest.fixture(scope="module")
def model():
    """A random model that rarely generates the EOS token."""
    random_model = make_random_model(num_layers=2, context=512)
    head = random_model.weights.head.at[:, EOS_TOKEN_ID].set(0)
    return random_model.replace(weights=random_model.weights.replace(head=head))


def create_engine(model, **config_fields):
    return Engine(model, EngineConfig("test", **config_fields))


@contextlib.contextmanager
def assert_no_compilation():
    event_names = []

    def record_event(name, *_, **__):
        event_names.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [name for name in event_names if "jaxpr_to_mlir" in name]


def run_requests(engine, requests):
    """Adds one of `requests` before each step. Returns each request's output token ids, and each step's outputs."""
    token_ids_by_request = {request.request_id: [] for request in requests}
    pending_requests = list(requests)
    step_outputs = []
    while pending_requests or engine.scheduler.has_unfinished_requests():
        if pending_requests:
            engine.scheduler.add_request(pending_requests.pop(0))
        outputs = engine.run_step()
        step_outputs.append(outputs)
        for request_id, token_id in outputs.new_tokens:
            token_ids_by_request[request_id].append(token_id)
    return list(token_ids_by_request.values()), step_outputs


def make_requests(prompt_lengths, max_tokens, **params):
    requests = []
    for request_id, prompt_length in enumerate(prompt_lengths):
        prompt = np.random.default_rng(request_id).integers(EOS_TOKEN_ID, size=prompt_length).tolist()
        requests.append(EngineCoreRequest(request_id, prompt, max_tokens, **params))
    return requests


def generate_reference(model, request):
    """Returns the unbatched output of `moe.generate_ids` for `request`, up to and including the first EOS token."""
    (token_ids,) = moe.generate_ids(
        model,
        [request.prompt_token_ids],
        request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
    )
    if EOS_TOKEN_ID in token_ids:
        return token_ids[: token_ids.index(EOS_TOKEN_ID) + 1]
    return token_ids


def join_routing_traces(step_outputs, request_id):
    """Returns the bytes of the top-k expert ids and of the top-k weights of `request_id`, over all `step_outputs`."""
    traces = [trace for step in step_outputs for trace in step.routing_traces if trace.request_id == request_id]
    assert traces
    return b"".join(trace.topk_ids for trace in traces), b"".join(trace.topk_weights for trace in traces)


def test_assert_no_compilation_detects_compilation():
    with pytest.raises(AssertionError), assert_no_compilation():
        jax.jit(lambda x: x + 1)(1)


def test_continuous_batching_matches_generate_ids_without_recompilation(model):
    engine = create_engine(model, max_num_seqs=4, max_num_batched_tokens=12)
    engine.warm_up()
    requests = make_requests([1, 140, 2, 13, *range(5, 18)], max_tokens=9)
    for request in requests[2::3]:
        request.temperature = 0.8
        request.top_p = 0.9
        request.seed = request.request_id
    shared_prefix = requests[1].prompt_token_ids
    requests[-1].prompt_token_ids[:0] = shared_prefix[:130]
    requests[-2].prompt_token_ids[:0] = shared_prefix[:50]

    with assert_no_compilation():
        output_ids, step_outputs = run_requests(engine, requests)

    cache_hit_lengths = [length for step in step_outputs for _, length in step.started_requests if length]
    assert cache_hit_lengths == [48, 128]
    assert output_ids == [generate_reference(model, request) for request in requests]
    assert len(set(map(tuple, output_ids))) == 17


def test_preemption_preserves_tokens_and_routing_trace(model):
    engine = create_engine(model, max_num_seqs=4, max_num_batched_tokens=12, kv_cache_tokens=512)
    info = engine.warm_up()
    requests = make_requests([250, 100], max_tokens=100, return_routing=True)
    requests[0].max_tokens = 150

    output_ids, step_outputs = run_requests(engine, requests)

    assert output_ids == [generate_reference(model, request) for request in requests]
    assignment_count = sum(np.frombuffer(step.tokens_per_expert, np.int32).sum() for step in step_outputs)
    computed_token_count = assignment_count // (len(info.moe_layers) * info.top_k)
    assert computed_token_count > 250 + 150 + 100 + 100  # so some tokens were recomputed
    routings = model(np.array([requests[1].prompt_token_ids + output_ids[1][:-1]])).routings
    topk_ids, topk_weights = join_routing_traces(step_outputs, request_id=1)
    assert topk_ids == np.stack([routing.experts[0] for routing in routings], 1).tobytes()
    expected_weights = np.stack([routing.weights[0] for routing in routings], 1).ravel()
    np.testing.assert_allclose(np.frombuffer(topk_weights, np.float32), expected_weights, atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's reduction order depends on the shapes")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_routing_weights_are_batch_invariant_under_chunked_prefill(dtype):
    model = make_random_model(dim=256, num_layers=2, context=256, dtype=dtype)
    requests = make_requests([100, 28], max_tokens=1, return_routing=True)
    batched_engine = create_engine(model, max_num_seqs=2, max_num_batched_tokens=128)
    chunked_engine = create_engine(model, max_num_seqs=2, max_num_batched_tokens=2)

    for request in requests:
        batched_engine.scheduler.add_request(request)
    _, batched_weights = join_routing_traces([batched_engine.run_step()], request_id=0)
    _, step_outputs = run_requests(chunked_engine, requests[:1])
    _, chunked_weights = join_routing_traces(step_outputs, request_id=0)

    assert batched_weights == chunked_weights


def test_expert_offloading_preserves_tokens(model):
    pool = moe.ExpertPool(5000)
    requests = make_requests([3, 9], max_tokens=6)
    engine = create_engine(model.with_pool(pool), max_num_seqs=2, max_num_batched_tokens=2)
    engine.warm_up()
    output_ids, _ = run_requests(engine, requests)
    assert output_ids == [generate_reference(model, request) for request in requests]
    assert pool.stats.misses > 8


def test_capacity_factor_limits_batch_to_one_sequence():
    engine = create_engine(make_random_model(capacity_factor=1.0))
    for request in make_requests([3, 3], max_tokens=1):
        engine.scheduler.add_request(request)
    assert len(engine.scheduler.schedule_step()) == 1


@pytest.mark.slow
def test_expert_rebalancing_reduces_imbalance_and_preserves_tokens(eight_devices, monkeypatch):
    monkeypatch.setattr(rebalancer, "_MIN_MEAN_TOKENS_PER_EXPERT", 4)
    model = make_random_model(num_experts=8, context=64)
    uniform_placement = moe.Placement.plan(np.ones(8), 2)
    # Routes all tokens to two experts that are placed only on the first device.
    overloaded_experts = np.setdiff1d(uniform_placement.experts[0], uniform_placement.experts[1])[:2]
    router = model.routers[0]
    model = model.replace(routers=(router.replace(bias=router.bias.at[overloaded_experts].set(99)),))
    requests = make_requests([20, 3, 9], max_tokens=12)
    expected_ids = [generate_reference(model, request) for request in requests]
    with jax.set_mesh(moe.make_mesh(data=1, expert=2)):
        sharded_model = moe.shard(model)
    engine = create_engine(sharded_model, max_num_seqs=2, max_num_batched_tokens=2)
    engine.warm_up()

    rebalances_by_round = [0]
    deadline = time.monotonic() + 60
    with assert_no_compilation():
        # Repeats until one full round has run after a rebalance.
        while sum(rebalances_by_round[:-1]) == 0 and time.monotonic() < deadline:
            output_ids, step_outputs = run_requests(engine, requests)
            assert output_ids == expected_ids
            rebalances_by_round.append(sum(step.rebalance_count for step in step_outputs))

    tokens_per_expert = np.frombuffer(step_outputs[0].tokens_per_expert, np.int32)
    assert uniform_placement.compute_imbalance(tokens_per_expert) > 1.9
    assert engine.model.moe_layers[0].placement.compute_imbalance(tokens_per_expert) < 1.1


def test_nan_logits_finish_request_with_invalid_token_id(model):
    nan_model = model.replace(weights=model.weights.replace(head=model.weights.head * np.nan))
    output_ids, _ = run_requests(
        create_engine(nan_model, max_num_seqs=4, max_num_batched_tokens=12), make_requests([2], 9)
    )
    assert output_ids == [[INVALID_TOKEN_ID]]
