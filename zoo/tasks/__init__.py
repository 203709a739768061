"""What a model's outputs mean. Each task is one module, and other code asks the task, not its name."""

from zoo.tasks.classification import Classification
from zoo.tasks.multi_label import MultiLabel
from zoo.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), MultiLabel())}
