"""A progress bar that appears once work has proved slow, and only where a person can see it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE_SECONDS = 2.0


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function to call with the number of steps done since the last call."""
    began, steps = time.monotonic(), 0
    show: Callable[[int], None] | None = None

    with ExitStack() as stack:

        def tick(done: int = 1) -> None:
            nonlocal steps, show
            steps += done
            if time.monotonic() - began >= PATIENCE_SECONDS:
                show = show or _open_bar(title, total, stack)
                show(steps)

        yield tick


def _open_bar(title: str, total: int | None, stack: ExitStack) -> Callable[[int], None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return lambda _: None
    columns = (title, BarColumn(), "step {task.completed:,}" + (f" of {total:,}" if total else ""))
    bar = stack.enter_context(Progress(*columns, console=console, transient=True))
    console.show_cursor()  # a process that is ended abruptly could not bring it back
    task = bar.add_task(title, total=total)
    return lambda steps: bar.update(task, completed=steps, refresh=True)
