"""Charges each call, transfer and wait to the meter and to the program's clock."""

import functools
import sys
import threading

from jaxplace._cost import host, timing
from jaxplace._dry_run import execution, meter, pace
from jaxplace._dry_run.clock import clock
from jaxplace._hardware.chips import Chip
from jaxplace._ledger.launches import Launch
from jaxplace._ledger.ledger import Producer
from jaxplace._model import events
from jaxplace._watch.call_records import CallRecord

# The calls of a line after which the Python that follows is priced. The cheapest of three is used, since one
# may end an epoch. They are unevenly spaced so that a short period cannot catch them all.
_SAMPLED_CALLS = {first + offset: offset for first in (40, 400, 4_000, 40_000) for offset in (0, 1, 3)}


class _Thread(threading.local):
    sample: meter.PythonSample | None = None


class Accounting:
    """Knows what each kind of call costs this machine, and what it would take on the hardware."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._python: dict[Producer, float] = {}  # The price of what runs between its call and the next.
        self._thread = _Thread()

    def called(self, launch: Launch, record: CallRecord) -> None:
        """Charge a call that went the whole way."""
        executable = launch.executable
        treatment = execution.treatments.get(executable) if executable else None
        if executable is None or treatment is None or executable in execution.warm:
            work = meter.SMALL_CALL + (1e6 * treatment.seconds if treatment else 0)
        else:
            work = meter.HOLLOW_CALL + meter.EACH_HOLLOW_ARRAY * (executable.arity + len(launch.origins))
        if launch.producer.jitted:
            clock.drivers.add(threading.get_ident())
        self.charge(launch.producer, work, *self.seconds(record))

    def seconds(self, record: CallRecord) -> tuple[float, float]:
        """Return the predicted time of a call on the host, and on the accelerator."""
        program = record.program
        arrays = (len(program.arguments), program.results) if program else (1, 1)
        known = program and program.timing
        on_accelerator = max(known.seconds, known.launching) if known else timing.least()
        return host.dispatch(*arrays, record.event.jitted), on_accelerator

    def seconds_of_event(self, event: events.Event, nbytes: int) -> float:
        """Return the predicted time for which a transfer holds the host up."""
        if not isinstance(event, events.Traffic):
            return 0.0
        return host.transfer(event, nbytes, self._chip)

    def charge(
        self, producer: Producer, work: float, host_seconds: float, accelerator_seconds: float
    ) -> None:
        """Charge one call. Every call comes here, so it is written for speed."""
        thread = self._thread
        if thread.sample is not None:
            thread.sample.finish()
            thread.sample = None
        meter.meter.spent += work + self._python.get(producer, 0.0)
        clock.call(host_seconds, accelerator_seconds)
        if producer.runs <= pace.TIMED_CALLS:
            pace.note(producer)
        if producer.runs in _SAMPLED_CALLS and sys.getprofile() is None:
            is_first = not _SAMPLED_CALLS[producer.runs]
            thread.sample = meter.PythonSample(functools.partial(self._note_python, producer, is_first))

    def _note_python(self, producer: Producer, is_first: bool, price: float) -> None:
        self._python[producer] = price if is_first else min(price, self._python.get(producer, price))

    def emitted(self, event: events.Event, nbytes: int, syncs: int) -> None:
        """Charge an event other than a call."""
        if isinstance(event, events.Compile):
            meter.meter.spent += meter.COMPILE
        elif isinstance(event, events.Traffic):
            meter.meter.spent += meter.TRANSFER
            if isinstance(event, events.Read) and nbytes >= events.LARGE:
                meter.meter.spent += meter.LARGE_READ + meter.EACH_READ_BYTE * nbytes
            if syncs:
                clock.wait(host.read(0))
            clock.host += self.seconds_of_event(event, nbytes)
