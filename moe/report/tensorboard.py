"""Writes TensorBoard event files without TensorFlow."""

import io
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self, SupportsFloat

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from moe.report.load_chart import draw_load_chart
from moe.storage.atomic import write_bytes_atomically
from moe.storage.io_errors import translate_write_errors

_FILE_COUNTER = itertools.count()  # distinguishes the files that a process creates within one second
# TensorBoard reads a run's files in name order and keeps the first hyperparameters, so this name sorts first.
_HPARAMS_FILE_NAME = "events.out.tfevents.0.hparams"
_FILE_VERSION = "brain.Event:2"
_RGB_COLORSPACE = 3


class EventWriter:
    """A context manager that writes the events of one run to a new file in `directory`.

    With `resume_at`, TensorBoard discards the events that an interrupted run logged at steps >= `resume_at`.

    Writes are synchronous. TensorBoard's own writer uses a thread, which prints a traceback when the disk is full.
    """

    def __init__(self, directory: Path, resume_at: int | None = None) -> None:
        self._path = directory / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.{next(_FILE_COUNTER):06}"
        with translate_write_errors(self._path):
            directory.mkdir(parents=True, exist_ok=True)
            self._writer = RecordWriter(self._path.open("wb"))
        self._write_event(Event(step=0, file_version=_FILE_VERSION))
        if resume_at is not None:
            self._write_event(Event(step=resume_at, session_log=SessionLog(status=SessionLog.START)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with translate_write_errors(self._path):
            self._writer.close()

    def _write_event(self, event: Event) -> None:
        """Sets the timestamp of `event`, writes it and flushes the file."""
        event.wall_time = time.time()
        with translate_write_errors(self._path):
            self._writer.write(event.SerializeToString())
            self._writer.flush()

    def _write_summary(self, values: Sequence[Summary.Value], step: int) -> None:
        self._write_event(Event(step=step, summary=Summary(value=values)))

    def add_scalars(self, values_by_tag: Mapping[str, SupportsFloat], step: int) -> None:
        """Logs each scalar in `values_by_tag` at `step`."""
        values = [Summary.Value(tag=tag, simple_value=float(value)) for tag, value in values_by_tag.items()]
        self._write_summary(values, step)

    def add_text(self, tag: str, message: str, step: int) -> None:
        """Logs `message` under `tag` at `step`."""
        tensor = TensorProto(dtype="DT_STRING", string_val=[message.encode()])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._write_summary([Summary.Value(tag=tag, metadata=metadata, tensor=tensor)], step)

    def add_load_image(self, tag: str, load_E: np.ndarray, step: int) -> None:
        """Logs a bar chart of `load_E`, the tokens per expert, under `tag` at `step`."""
        chart = draw_load_chart(load_E)
        png_buffer = io.BytesIO()
        chart.save(png_buffer, "PNG")
        image = Summary.Image(
            height=chart.height,
            width=chart.width,
            colorspace=_RGB_COLORSPACE,
            encoded_image_string=png_buffer.getvalue(),
        )
        self._write_summary([Summary.Value(tag=tag, image=image)], step)


def write_hparams_file(directory: Path, hyperparameters: Mapping[str, object], group: str) -> None:
    """Replaces the `hyperparameters` of the run in `directory`. Runs with the same `group` share a row of HParams.

    A value of None is omitted: as text, it would make the dashboard's filter hide the runs that have a number.
    """
    session_info = plugin_data_pb2.SessionStartInfo(group_name=group, start_time_secs=time.time())
    for name, value in hyperparameters.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            session_info.hparams[name].number_value = value
        elif value is not None:
            session_info.hparams[name].string_value = str(value)
    plugin_data = plugin_data_pb2.HParamsPluginData(session_start_info=session_info)
    summary_value = Summary.Value(
        tag=hparams_metadata.SESSION_START_INFO_TAG,
        metadata=hparams_metadata.create_summary_metadata(plugin_data),
        tensor=hparams_metadata.NULL_TENSOR,
    )
    content = io.BytesIO()
    for event in (Event(file_version=_FILE_VERSION), Event(summary=Summary(value=[summary_value]))):
        event.wall_time = time.time()
        RecordWriter(content).write(event.SerializeToString())
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    write_bytes_atomically(directory / _HPARAMS_FILE_NAME, content.getvalue())
