"""Sharing passes between jobs that each ask about the rows, such as the terms of a model as they learn.

A job is ordinary code that asks one question after another. It is stopped at the first that has no answer yet, and run
again from its start once a pass has answered that question for all of the jobs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple

from nestla.data.source import Result
from nestla.data.spark.parts import Combine, Nothing, Parts, Values, combined
from nestla.data.spark.ranks import Sort, ranked
from nestla.data.table import Table
from nestla.errors import NestlaError

_answers: ContextVar[Iterator[Any]] = ContextVar("answers")  # those that the running job has yet to be given


class Total(NamedTuple):
    """A question whose answer is the parts' `values`, reduced by `combine` in the order of the rows."""

    values: Values
    combine: Combine


class _Waiting(BaseException):
    """This stops a job, and holds its question. It is no `Exception`, so that the job does not catch it."""


def ask(parts: Parts, question: Total | Sort) -> Any:
    """Return the answer to a question. Outside `together` that takes a pass of its own."""
    if (answers := _answers.get(None)) is None:
        return parts.gather(*question) if isinstance(question, Total) else ranked(parts, [question])[0]
    if (answer := next(answers, Nothing)) is Nothing:
        raise _Waiting(question)
    if isinstance(answer, NestlaError):
        raise answer
    return deepcopy(answer) if isinstance(question, Total) else answer  # the job may change it, and then run again


def together(parts: Parts, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the jobs' results. Each must ask the same questions whenever it is given the same answers."""
    answers: list[list[Any]] = [[] for _ in jobs]
    results: dict[int, Result] = {}
    waiting: dict[int, Any] = {}
    due = list(range(len(jobs)))
    while True:
        for index in due:
            token = _answers.set(iter(answers[index]))
            try:
                results[index] = jobs[index]()
            except _Waiting as stop:
                [waiting[index]] = stop.args
            finally:
                _answers.reset(token)
        if not waiting:
            return [results[index] for index in range(len(jobs))]
        # Sorts go first, since the jobs that wait for one will then want totals too.
        sorts = [index for index, question in waiting.items() if isinstance(question, Sort)]
        due = sorted(sorts or waiting)
        found = (ranked if sorts else _totals)(parts, [waiting.pop(index) for index in due])
        for index, answer in zip(due, found, strict=True):
            answers[index].append(answer)


def _totals(parts: Parts, questions: Sequence[Total]) -> list[Any]:
    """Return each question's answer or error, from one pass."""

    def values(partition: Iterable[Table]) -> Iterator[list[Any]]:
        return ([next(question.values([part]), Nothing) for question in questions] for part in partition)

    def combine(first: list[Any], second: list[Any]) -> list[Any]:
        return list(map(combined, (question.combine for question in questions), first, second))

    return list(parts.gather(values, combine))
