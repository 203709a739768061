"""What runs in one of a loader's processes."""

import os
import struct
from contextlib import suppress
from multiprocessing.connection import Connection

from zoo.data.decode.pillow_images import silence_pillows_size_warning
from zoo.data.loader.bad_records import Failure
from zoo.data.loader.workers.shared_memory import Slots
from zoo.system.parallel import keep_freed_image_buffers

# The slot, its number of rows, and which of how many parts of them to fill. All workers read tasks from
# one pipe, which keeps them whole because they have one size.
TASK = struct.Struct("4I")


def serve(line: int) -> None:
    """Fill parts of batches until the loader closes its pipes, or dies."""
    silence_pillows_size_warning()
    keep_freed_image_buffers()
    with suppress(EOFError, ConnectionError), Connection(line) as loader:
        shared, memory, layout, tasks = loader.recv()
        batcher, slots = shared.load(), Slots(memory, layout)
        while task := os.read(tasks, TASK.size):
            slot, size, part, parts = TASK.unpack(task)
            outcome: list[Failure] | Exception
            try:
                outcome = batcher.fill(slots.rows(slot, size), (part, parts))
            except Exception as error:
                outcome = error
            loader.send((slot, part, outcome))
