"""Real Spark on this machine, for the benchmarks and the tests."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


def start(master: str, memory: str = "1g") -> Any:
    """A session that listens on loopback alone, and whose workers import what this process does."""
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": memory,
        "spark.executorEnv.PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": "2",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master(master).config(map=settings).getOrCreate()


@contextmanager
def counting_passes() -> Iterator[tuple[mock.Mock, mock.Mock]]:
    """The `call_count` of the first is that of all passes over the rows, and of the second the engine's own."""
    from nestla.data.spark.parts import Parts
    from nestla.model.streamed import StreamedProblem

    with (
        mock.patch.object(Parts, "mapped", autospec=True, side_effect=Parts.mapped) as every,
        mock.patch.object(StreamedProblem, "sum", autospec=True, side_effect=StreamedProblem.sum) as own,
    ):
        yield every, own
