"""Tests `moe.join_hosts` in simulated Slurm and Open MPI environments.

JAX's own cluster detection runs, without its cloud and Kubernetes probes. Its gRPC service and sockets are mocks.
"""

import errno
import os
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest
from jax._src import clusters, distributed

import moe

COORDINATOR = "192.0.2.1:1234"  # reserved for documentation
EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
OPEN_MPI_5 = {
    "OMPI_VERSION": "5.0.8",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}


def make_slurm_variables(tasks_per_host, local_index):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "node[1-2]",
        "SLURM_NTASKS": str(2 * tasks_per_host),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_host}(x2)",
        "SLURM_PROCID": str(tasks_per_host + local_index),
        "SLURM_LOCALID": str(local_index),
    }


@pytest.fixture
def join_cluster(monkeypatch):
    """Calls `moe.join_hosts` with only the environment `variables`, and returns what JAX was configured with."""
    settings = {}
    runtime = Mock()
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [clusters.OmpiCluster, clusters.SlurmCluster])
    monkeypatch.setattr(clusters.Mpi4pyCluster, "is_env_present", lambda: False)
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(process_index=0)])
    monkeypatch.setattr("moe.distributed.multihost.wait_at_barrier", Mock())
    monkeypatch.setattr(socket, "create_server", Mock())

    def join_with_variables(variables, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            moe.join_hosts(*arguments)
        service_call = runtime.get_distributed_runtime_service.call_args
        return SimpleNamespace(
            gpus=settings.get("jax_cuda_visible_devices", "all"),
            rank=(distributed.global_state.process_id, distributed.global_state.num_processes),
            bind_address=service_call and service_call.args[0],
            settings=settings,
        )

    return join_with_variables


@pytest.mark.parametrize("arguments", [(COORDINATOR, 2, 1), ()])
def test_one_slurm_task_per_host_uses_all_gpus(join_cluster, arguments):
    process = join_cluster(make_slurm_variables(1, 0) | EIGHT_GPUS, *arguments)
    assert (process.gpus, process.rank) == ("all", (1, 2))


@pytest.mark.parametrize(
    ("variables", "expected_gpus"),
    [
        (make_slurm_variables(8, 3) | EIGHT_GPUS, "3"),
        (make_slurm_variables(2, 1) | EIGHT_GPUS, "4,5,6,7"),
        (make_slurm_variables(8, 3) | {"CUDA_VISIBLE_DEVICES": "0"}, "all"),
        (make_slurm_variables(2, 1) | {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_PER_TASK": "h100:4"}, "all"),
        (make_slurm_variables(8, 3) | EIGHT_GPUS | {"SLURM_GPUS_PER_TASK": "1"}, "3"),  # --gpu-bind=none
        (make_slurm_variables(1, 0) | EIGHT_GPUS | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
    ],
)
def test_slurm_tasks_divide_gpus_of_host(join_cluster, variables, expected_gpus):
    assert join_cluster(variables).gpus == expected_gpus


def test_open_mpi_5_with_coordinator_needs_no_mpi4py(join_cluster):
    process = join_cluster(OPEN_MPI_5 | EIGHT_GPUS, COORDINATOR)
    assert (process.gpus, process.rank) == ("2,3", (5, 8))


def test_open_mpi_5_without_coordinator_names_mpi4py(join_cluster):
    with pytest.raises(moe.InputError, match=r"--coordinator.*mpi4py"):
        join_cluster(OPEN_MPI_5)


@pytest.mark.parametrize(
    ("variables", "coordinator", "expected_address"),
    [
        ({}, COORDINATOR, COORDINATOR),
        ({}, "[2001:db8::1]:1234", "[2001:db8::1]:1234"),
        ({"JAX_COORDINATOR_ADDRESS": COORDINATOR}, None, COORDINATOR),
        ({"JAX_COORDINATOR_BIND_ADDRESS": "192.0.2.2:99"}, COORDINATOR, "192.0.2.2:99"),
    ],
)
def test_coordinator_binds_only_given_address(join_cluster, variables, coordinator, expected_address):
    assert join_cluster(variables, coordinator, 2, 0).bind_address == expected_address


def test_coordinator_rejects_address_of_another_host(join_cluster):
    socket.create_server.side_effect = OSError(errno.EADDRNOTAVAIL, "not available")
    with pytest.raises(moe.InputError, match=f"cannot listen at {COORDINATOR}.*JAX_COORDINATOR_BIND_ADDRESS"):
        join_cluster({}, COORDINATOR, 2, 0)


def test_coordinator_rejects_host_name_that_resolves_to_loopback(join_cluster, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", Mock(return_value=[(socket.AF_INET, 1, 6, "", ("127.0.1.1", 1234))]))
    with pytest.raises(moe.InputError, match=r"host0 resolves to 127\.0\.1\.1"):
        join_cluster({}, "host0:1234", 2, 0)


def test_unequal_device_counts_are_rejected(join_cluster, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(process_index=index) for index in (0, 0, 1)])
    with pytest.raises(moe.InputError, match=r"same number of devices; got \[2, 1\]"):
        join_cluster({}, COORDINATOR, 2, 1)


def test_join_hosts_disables_compilation_cache(join_cluster):
    assert join_cluster({}, COORDINATOR, 2, 1).settings["jax_enable_compilation_cache"] is False
