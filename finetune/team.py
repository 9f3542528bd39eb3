"""Several processes on one job. The first leads, and the others compute the batches that it sends.

Only the leader reads the data, runs the solvers, keeps the time and writes. So no decision can
differ between processes, and a job gives what one process gives.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import InputError, TeamBroken, counted
from topwork.finetune.member import Member

LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_", "OMPI_", "MV2_", "ACCELERATE_")


_leader: Member | None = None


def size() -> int:
    return _leader.size if _leader else 1


def size_for(network: nn.Module) -> int:
    """How many processes hold this network."""
    return _leader.size if _leader and _leader.network is network else 1


@contextmanager
def sharing(network: nn.Module, hardware: Hardware) -> Iterator[None]:
    """Give the others a copy. Meanwhile only weights that require a gradient may change."""
    if not (leader := _leader) or leader.network is not None:
        yield
        return
    cores = torch.get_num_threads()
    try:
        leader.ask([partial(Member.adopt, network=network, device=hardware.device)] * leader.size)
        torch.set_num_threads(leader.cores)
        yield
    finally:
        torch.set_num_threads(cores)
        leader.forget()


def update(network: nn.Module) -> None:
    """Bring the others' copies up to date, with no gradients."""
    if _leader and size_for(network) > 1:
        _leader.tell_everyone(Member.copy_weights)


def add_gradients(network: nn.Module) -> None:
    if _leader and size_for(network) > 1:
        _leader.tell_everyone(Member.add_gradients)


def run[T](network: nn.Module, works: Sequence[Callable[[Any], T]]) -> list[T]:
    """Call each on one process's copy of the network, the first here."""
    if not (_leader and works[1:]):
        return [work(network) for work in works]
    return _leader.ask([partial(Member.apply, work=work) for work in works])


@contextmanager
def launched() -> Iterator[bool]:
    """Join the processes of torchrun or accelerate launch. Yield whether this one is to lead."""
    member = Member(int(os.environ.get("LOCAL_RANK", 0)))
    for name in list(os.environ):  # Accelerate would otherwise expect every process in each step.
        if name.startswith(LAUNCHERS_VARIABLES):
            del os.environ[name]
    with _taking_part(member):
        yield member.rank == 0


@contextmanager
def of(count: int, hardware: Hardware) -> Iterator[None]:
    """Lead so many processes on this machine, unless a launcher has made a team already."""
    if count == 1 or _leader:
        yield
        return
    if hardware.device.type == "mps" or hardware.precision == "int8":
        raise InputError("--devices is for CUDA devices, or a CPU without int8. Leave it out.")
    if hardware.is_cuda and count > (present := torch.cuda.device_count()):
        raise InputError(f"PyTorch finds only {counted(present, 'GPU')} here. Lower --devices.")
    with ExitStack() as stack:
        meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/meeting"
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":  # Nothing listens beyond loopback.
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        share = max(1, torch.get_num_threads() // count)
        others = [stack.enter_context(_follower(meeting, n, count, share)) for n in range(1, count)]
        if not all(other.stdout and other.stdout.readline() for other in others):
            raise TeamBroken("One of the processes of --devices could not start.")
        leader = Member(0, init_method=meeting, rank=0, world_size=count)
        leader.cores = share
        with _taking_part(leader):
            yield


@contextmanager
def _taking_part(member: Member) -> Iterator[None]:
    global _leader
    try:
        with member.taking_part():
            _leader = None if member.rank else member
            yield
    finally:
        _leader = None


@contextmanager
def _follower(meeting: str, rank: int, count: int, cores: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "topwork.finetune.follower", meeting, rank, count]
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": str(cores)},
        start_new_session=True,  # Ctrl-C is for the leader.
    ) as process:
        try:
            yield process
        finally:
            process.kill()
