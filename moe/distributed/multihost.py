"""Coordinates the processes of a multi-host run. In a single process, this module does not import JAX."""

import collections
import contextlib
import errno
import hashlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator

from moe.distributed.launchers import detect_launched_task, select_local_device_ids
from moe.errors import InputError

_HEARTBEAT_TIMEOUT_SECONDS = 30  # a process with no heartbeat for this long is considered failed, and the others exit


class SynchronizedError(InputError):
    """An error that every process has raised, so that all of them can shut down cleanly."""


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback IP address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `HOST:PORT` or `[IPv6]:PORT`."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT; got {address}")
    return host.strip("[]"), int(port)


def _check_bind_address(address: str) -> None:
    """Raises `InputError` if the coordinator cannot listen at `address`, where JAX would crash or wait for minutes."""
    host, port = _split_address(address)
    try:
        endpoints = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"cannot listen at {address}: the host name {host} does not resolve") from None
    ip_addresses = [str(socket_address[0]) for *_, socket_address in endpoints]
    if not is_loopback(host) and all(map(is_loopback, ip_addresses)):  # Debian maps a host's own name to 127.0.1.1
        raise InputError(
            f"cannot listen at {address}: {host} resolves to {ip_addresses[0]} here, which other hosts cannot reach; "
            "pass this host's IP address as --coordinator, or localhost if all processes run on this host"
        )
    error_numbers = []
    for family, *_, socket_address in endpoints:
        try:
            socket.create_server(socket_address, family=family).close()
        except OSError as error:
            error_numbers.append(error.errno or 0)
    if errno.EADDRINUSE in error_numbers:
        raise InputError(f"cannot listen at {address}: {os.strerror(errno.EADDRINUSE)}")
    if len(error_numbers) == len(endpoints):  # one usable endpoint suffices, as on a host without IPv6
        raise InputError(
            f"cannot listen at {address}: {os.strerror(error_numbers[0])}; if that address is forwarded to this host, "
            "set JAX_COORDINATOR_BIND_ADDRESS to a local HOST:PORT"
        )


def _check_equal_device_counts() -> None:
    """Raises `SynchronizedError` unless all processes have equally many devices, which JAX's collectives assume."""
    import jax

    device_counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(device_counts.values())) > 1:
        counts_by_process = [device_counts[index] for index in sorted(device_counts)]
        raise SynchronizedError(f"all processes must have the same number of devices; got {counts_by_process}")


def join_hosts(coordinator: str | None = None, processes: int | None = None, index: int | None = None) -> None:
    """Initializes JAX's distributed runtime. Call it before any other use of JAX.

    Slurm, Open MPI or a TPU pod supplies each argument that is None. The processes that Slurm or Open MPI starts on a
    host divide its GPUs equally.

    Args:
        coordinator: The `HOST:PORT` address of process 0, which listens only there.
        processes: The number of processes.
        index: This process's id, from 0 to `processes - 1`.

    Raises:
        InputError: If an argument is invalid, or is None and cannot be detected.
    """
    coordinator = coordinator if coordinator is not None else os.environ.get("JAX_COORDINATOR_ADDRESS") or None
    task = detect_launched_task()
    if task is not None:
        processes = task.process_count if processes is None else processes
        index = task.process_index if index is None else index
    if index is not None and processes is not None and not 0 <= index < processes:
        raise InputError(f"--process-id must be from 0 to {processes - 1} for --num-processes={processes}; got {index}")
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
    if coordinator is not None:
        _split_address(coordinator)
    if bind_address is not None and index == 0:
        _check_bind_address(bind_address)
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # the service would intercept SIGTERM
    if "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        # Only process 0 writes the cache. After its cache hit, the others would wait for its share of the autotuning.
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            index,
            local_device_ids=select_local_device_ids(task),
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=bind_address,
        )
    except ValueError as error:
        raise InputError(
            f"cannot join the other processes: {error} Outside Slurm, Open MPI and TPU pods, "
            "pass --coordinator, --num-processes and --process-id"
        ) from None
    except (RuntimeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        if coordinator is None and task is not None and task.needs_mpi4py:
            reason = f"Open MPI 5 needs --coordinator HOST:PORT, or a working mpi4py to find it ({reason})"
        raise InputError(f"cannot join the other processes: {reason}") from None
    _check_equal_device_counts()
    wait_at_barrier()  # the first collective has a short connection timeout, so it precedes any slow work


def get_process_count() -> int:
    """Returns the number of processes in the run, without importing JAX."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return 1
    return jax.process_count()


def is_primary_process() -> bool:
    """Returns whether this is process 0, which alone writes results, reports and TensorBoard events."""
    return get_process_count() == 1 or sys.modules["jax"].process_index() == 0


def all_gather_text(text: str) -> list[str]:
    """Returns every process's `text`, ordered by process id."""
    if get_process_count() == 1:
        return [text]
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    encoded = text.encode(errors="backslashreplace")
    with jax.set_mesh(None):
        max_length = max(1, int(process_allgather(np.int32(len(encoded))).max()))
        rows = process_allgather(np.frombuffer(encoded.ljust(max_length, b"\0"), np.uint8))
    return [row.tobytes().rstrip(b"\0").decode() for row in rows]


def assert_equal_across_hosts(value: object, description: str) -> None:
    """Raises `SynchronizedError` in all processes if `repr(value)` differs between them, which would deadlock later."""
    digests = all_gather_text(hashlib.sha256(repr(value).encode()).hexdigest())
    if len(set(digests)) > 1:
        raise SynchronizedError(
            f"the processes differ in {description}; run each with the same command and the same files"
        )


def wait_at_barrier() -> None:
    """Blocks until every process has reached this barrier."""
    all_gather_text("")


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Propagates an `InputError` or `OSError` in any process's `with` block to all processes, to avoid a deadlock."""
    if get_process_count() == 1:
        yield
        return
    local_message = ""
    try:
        yield
    except (InputError, OSError) as error:
        local_message = str(error)
    messages = all_gather_text(local_message)
    for process_index, message in enumerate(messages):
        if message:
            raise SynchronizedError(message if len(set(messages)) == 1 else f"process {process_index}: {message}")
