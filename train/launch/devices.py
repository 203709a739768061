"""PyTorch wants a process for each device. The caller's drives the first, and starts one for each other."""

import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

from train.cluster.group import Group, ProcessPlace
from train.config.checks import split_problems
from train.config.settings import Settings
from train.launch.membership import Seat
from train.plan import Plan
from train.reporting.console import EarlyLines, logging_to_console, warnings_only
from train.run import run
from zoo import Model, ZooError
from zoo.cluster.network import reserved_port
from zoo.cluster.roles import LOOPBACK, WORKER, Role
from zoo.cluster.watchdog import Timeouts
from zoo.cluster.worker import interruptible
from zoo.data.decode.pillow_images import silence_pillows_size_warning
from zoo.errors import ClusterLostError, raise_together
from zoo.runtime.cuda import visible_gpus
from zoo.system.child import Child, handed_over, taken_over

_SECONDS_TO_EXPLAIN = 2
# The devices of one run get as long as one process would. PyTorch needs a number.
_NO_LIMITS = Timeouts(start=1e6, step=1e6)
_HandOver = Callable[[Model], None] | None


def on_each_device(plan: Plan, seat: Seat, early: EarlyLines, hand_over: _HandOver) -> dict[str, Any]:
    """Train on this machine's devices."""
    role = seat.role
    with ExitStack() as stack:
        if role and role.by_torchrun:
            _check_gpus(plan.settings, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        own = role or Role(WORKER, 0, 1, 0, LOOPBACK, stack.enter_context(reserved_port()))
        devices = 1 if own.by_torchrun else plan.settings.devices  # torchrun has started one for each.
        place = ProcessPlace(own, 0, devices, seat.job)
        helpers = _start_helpers(stack, plan, place) if devices > 1 else []
        # A script gets its KeyboardInterrupt, unless this process may have to wait for other machines.
        stack.enter_context(interruptible() if role else nullcontext())
        seat.is_taken = True
        return _train(plan, place, helpers, early, hand_over)


def _check_gpus(settings: Settings, processes: int) -> None:
    stated, visible = len(settings.gpu_ids), len(visible_gpus() or ())
    if stated and (processes > visible or (stated != processes and settings.gpus != 1)):
        raise ZooError(
            f"torchrun has started {processes} processes here, for gpus={settings.gpus} of {visible} GPUs. "
            "Give --nproc-per-node and gpus= the same count."
        )


def _start_helpers(stack: ExitStack, plan: Plan, place: ProcessPlace) -> list[Child]:
    without_callbacks = replace(plan, hooks=replace(plan.hooks, callbacks=()))
    try:
        path = stack.enter_context(handed_over((without_callbacks, place)))
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ZooError(
            f"The loss and the metrics must be copied to a process for each device, and cannot be: {error}. "
            "Write them as functions that hold no file, lock or connection."
        ) from error
    return [
        stack.enter_context(closing(Child(f"device {device}", help_with, path, device)))
        for device in range(1, place.devices)
    ]


def help_with(path: str, device: int) -> None:
    silence_pillows_size_warning()
    plan, place = taken_over(path)
    with logging_to_console():
        _train(plan, replace(place, device=device), [], EarlyLines(), None)


def _train(
    plan: Plan, place: ProcessPlace, helpers: list[Child], early: EarlyLines, hand_over: _HandOver
) -> dict[str, Any]:
    is_limited = plan.settings.dist.name != "none" or place.role.by_torchrun
    group = Group(place, plan.settings.dist.timeouts if is_limited else _NO_LIMITS, helpers)
    try:
        group.join(bool(plan.settings.gpu_ids))
        settings = _for_one_device(plan.settings, group)
        raise_together(split_problems(settings, group.size))
        group.prove(next(iter(settings.gpu_ids), None))
        with nullcontext() if group.is_chief else warnings_only():
            summary = run(replace(plan, settings=settings), group, early, hand_over)
    except BaseException as error:
        posted = group.share_error(error)
        cause = _cause_of_loss(helpers, posted) if isinstance(error, ClusterLostError) else None
        group.abandon(cause or error)
        if cause:
            raise cause from error
        raise
    group.leave()
    return summary


def _for_one_device(settings: Settings, group: Group) -> Settings:
    """Give this process its GPU.

    A machine's processes take its GPUs in turn. A launcher may have shown a worker only its own.
    """
    ids = settings.gpu_ids
    if ids and isinstance(settings.gpus, int) and len(visible_gpus() or ()) > max(len(ids), group.local_rank):
        ids = list(range(group.local_rank + 1))
    return replace(settings, gpus=[ids[group.local_rank % len(ids)]] if ids else 0, cpu_replicas=1)


def _cause_of_loss(helpers: list[Child], posted: ZooError | None) -> ZooError | None:
    for helper in helpers:
        helper.wait(_SECONDS_TO_EXPLAIN / len(helpers))
    failed = min(
        (one for one in helpers if one.has_failed), key=lambda one: one.process.returncode, default=None
    )
    if failed and failed.process.returncode == 1:
        return ZooError(f"On {failed.label}: {failed.how_it_ended()}")
    if posted or not failed:
        return posted
    return ClusterLostError(f"{failed.how_it_ended()} Once started again, a run continues with resume=true.")
