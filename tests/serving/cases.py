"""Helpers for the serving tests: small servers, their clients, and a model with a fixed cyclic output."""

import contextlib
import itertools
import json
import os
import time

import httpx2
import jax
import jax.numpy as jnp
import numpy as np
import openai
from clients import MOE_SERVE_COMMAND, launch_server

from tests.helpers import make_random_model

CYCLE_TEXT = "汉😀é"  # nine distinct bytes in UTF-8
_PROMPT_SEEDS = itertools.count()


def make_cyclic_model():
    """Returns a dense model that predicts the next byte of `CYCLE_TEXT`, and its first byte after any other token."""
    model = make_random_model(dense_layers=(0,), context=4096)
    token_ids = list(CYCLE_TEXT.encode())
    embedding = np.zeros((257, 16), np.float32)
    embedding[:, len(token_ids) - 1] = 1
    embedding[token_ids] = np.eye(16)[: len(token_ids)]
    head = np.zeros((16, 257), np.float32)
    head[range(len(token_ids)), np.roll(token_ids, -1)] = 50
    # Norm scales are 1 and all matrices are 0, so the blocks pass the embedding through.
    weights = jax.tree.map(lambda array: jnp.full_like(array, array.ndim == 1), model.weights)
    return model.replace(weights=weights.replace(embedding=jnp.asarray(embedding), head=jnp.asarray(head)))


def launch_small_server(model_name, *flags, **environment):
    """Returns the context manager of a two-slot server of `model_name` on one CPU device.

    It uses the tests' compilation cache. `flags` and `environment` override the defaults.
    """
    jax_environment = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir, "JAX_PLATFORMS": "cpu"}
    default_flags = ("--slots", 2, "--step-tokens", 4, "--cool-down", 0.2)
    return launch_server(
        *MOE_SERVE_COMMAND, model_name, *default_flags, *flags, env=os.environ | jax_environment | environment
    )


def create_openai_client(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=60)


def post_request(server, body, path="/v1/completions", **options):
    """Posts `body` to `server`. A dict is encoded as JSON, and any other body is sent unchanged."""
    content = json.dumps(body) if isinstance(body, dict) else body
    return httpx2.post(server.url + path, content=content, timeout=60, trust_env=False, verify=False, **options)


def count_cached_tokens(server, first_request, second_request):
    """Posts a new prompt of 40 tokens twice, and returns the second request's prefix-cache hit length.

    Each request is a pair of additional body fields and headers.
    """
    prompt = np.random.default_rng(next(_PROMPT_SEEDS)).integers(5, 40, size=40).tolist()
    initial_count = server.get_metric("moe_cached_tokens_total")
    for fields, headers in (first_request, second_request):
        assert post_request(server, {"prompt": prompt, "max_tokens": 1, **fields}, headers=headers).status_code == 200
    return server.get_metric("moe_cached_tokens_total") - initial_count


def get_health(server):
    return json.loads(server.fetch_path("/health"))


def get_port(server):
    return int(server.url.rpartition(":")[2])


@contextlib.contextmanager
def stall_primary_engine(server):
    engine_process = server.get_engine_processes()[0]
    engine_process.suspend()
    try:
        yield
    finally:
        engine_process.resume()


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
