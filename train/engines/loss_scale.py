"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from zoo.graph import Arrays

_SMALLEST, _LARGEST = 1, 1 << 24
_STEPS_TO_GROW = 2000
_KEY = "loss_scale:state"


@dataclass
class LossScale:
    value: int = 1 << 16
    clean_steps: int = 0
    skipped_steps: int = 0

    @property
    def can_shrink(self) -> bool:
        return self.value > _SMALLEST

    def note(self, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        self.clean_steps += 1
        if overflowed:
            self.clean_steps = 0
            self.value = max(_SMALLEST, self.value // 2)
            self.skipped_steps += 1
        elif self.clean_steps == _STEPS_TO_GROW:
            self.clean_steps = 0
            self.value = min(_LARGEST, self.value * 2)

    def value_after(self, overflowed: bool) -> int:
        """Say what ``note`` would make of the value."""
        copy = replace(self)
        copy.note(overflowed)
        return copy.value

    def state(self) -> Arrays:
        return {_KEY: np.array(astuple(self), np.float32)}

    def load_state(self, state: Arrays) -> None:
        if _KEY in state:
            self.value, self.clean_steps, self.skipped_steps = map(int, state[_KEY])
