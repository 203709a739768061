"""Training data whose epochs come from different loaders."""

from collections.abc import Callable, Generator
from contextlib import closing

from zoo.data import Batch, Loader


class ChangingLoader:
    """``for_epoch`` gives each epoch's loader, which must cut the set into batches as ``usual`` does."""

    def __init__(
        self, usual: Loader, for_epoch: Callable[[int], Loader], skipped: dict[str, str] | None = None
    ) -> None:
        self.steps_before, self.samples_in = usual.steps_before, usual.samples_in
        self.part_sizes = usual.part_sizes
        self._for_epoch, self._current = for_epoch, usual
        self._skipped = {} if skipped is None else skipped

    @property
    def skipped(self) -> dict[str, str]:
        return self._skipped | self._current.skipped

    def epoch(self, epoch: int, skip: int = 0) -> Generator[Batch, None, None]:
        loader = self._for_epoch(epoch)
        if loader is not self._current:
            self._skipped |= self._current.skipped
            self._current.close()
            self._current = loader
        with closing(loader.epoch(epoch, skip)) as batches:
            yield from batches

    def close(self) -> None:
        self._current.close()


TrainingData = Loader | ChangingLoader
