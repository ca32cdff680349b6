"""Predicts the time of a step and of a whole run, from a dry run's calls and transfers."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxplace._cost import batches, collectives, compiling, host, ranges, timing
from jaxplace._hardware.chips import Hardware
from jaxplace._hardware.prices import Price
from jaxplace._model import events, times
from jaxplace._model.labels import direction, on_accelerator
from jaxplace._model.recording import Process, Tally
from jaxplace._model.sites import Line, Site
from jaxplace._model.steps import Loop, main_loop, total_steps
from jaxplace._model.times import Forecast, TimedCalls, TimeGap, TimeShare, Timing

_SHARE_OF_STEPS = 0.5  # What runs at this share of the steps, or more, is part of a step.
_WARM_UP = 10  # Steps. What begins within these may still be part of each later one.
_NEGLIGIBLE = 0.001  # Calls with a loop of unknown length that take less of the time leave it known.
_LEAST_PYTHON = 1e-4  # Seconds. A dry run's own work between two calls comes near this.
_NOTABLE_PYTHON = 0.03  # Of a step.
_SHARE_OF_AN_EAGER_LOOP = 0.01  # Of the run, for its heaviest operation. One with less is only setting up.
_MORE_THAN_SETTING_UP = 10.0  # Seconds, of a run with no jitted step.


@dataclass
class _Calls:
    """The calls that one line makes of one function."""

    site: Site
    function: str
    jitted: bool
    # By program, with the calls that a dry run skipped.
    counts: collections.Counter[int | None] = field(default_factory=collections.Counter)
    tallies: list[Tally[events.Event]] = field(default_factory=list)  # Of those that it made.


@dataclass
class _Load:
    """What the devices and the host each have to do, in a step or outside all steps."""

    device: list[TimeShare] = field(default_factory=list)
    host: list[TimeShare] = field(default_factory=list)
    launching: list[TimeShare] = field(default_factory=list)  # The host's, while the devices work.
    overheads: dict[Line, float] = field(default_factory=lambda: collections.defaultdict(float))
    waits: dict[Line, float] = field(default_factory=lambda: collections.defaultdict(float))
    eager_calls: float = 0.0
    flops: float = 0.0
    peak_seconds: float = 0.0
    gaps: list[TimeGap] = field(default_factory=list)
    unbounded_seconds: float = 0.0  # Of the calls that could take any time at all.

    def parts(self) -> list[TimeShare]:
        """Return the parts of the wall time. A host that never waits counts only beyond the devices' time."""
        in_turn, beside = (self.host, self.launching) if self.waits else ([], self.host + self.launching)
        idle = max(_total(beside) - _total(self.device), 0)
        exposed = (part._replace(seconds=part.seconds * idle / _total(beside)) for part in beside if idle)
        return [part for part in timing.merged([*self.device, *in_turn, *exposed]) if part.seconds]


def forecast(
    process: Process, hardware: Hardware, price: Price | None = None, is_finished: bool = True
) -> Forecast:
    """Predict a recorded run on `hardware`, which may have other chips than those it was recorded for.

    Unless `is_finished`, the dry run did not see the whole run, and only the part that ran has a time.
    """
    timings = {
        number: timing.predict(program.kernels, hardware) if program.kernels else program.timing
        for number, program in process.programs.items()
    }
    all_calls = _calls(process)
    loop = main_loop(process)
    main = all_calls[loop.function, loop.location] if loop else _eager_step(list(all_calls.values()), timings)
    steps = main.counts.total() if main else 1
    step = _Load()
    rest = _Load()
    stages = []
    for calls in all_calls.values():
        if main and _is_in_step(calls.tallies, calls.counts.total() / steps, main):
            stage = _add_calls(step, calls, steps, process, timings)._replace(in_step=True)
        else:
            stage = _add_calls(rest, calls, 1, process, timings)
        if calls.jitted:
            stages.append(stage)
    steps_run = sum(tally.count for tally in main.tallies) if main else 1  # Skipped ones have no traffic.
    for tallies in _traffic(process):
        is_regular = main and _is_in_step(tallies, sum(tally.count for tally in tallies) / steps_run, main)
        recurs = (
            main and _is_in_step(tallies, 1, main) and not (loop and _begins_late(tallies, process, loop))
        )
        if recurs and is_regular:
            _add_traffic(step, tallies, steps_run, hardware)
        elif recurs:  # Such as a download at every hundredth step, which the skipped steps have too.
            _add_traffic(rest, tallies, steps_run / steps, hardware)
        else:
            _add_traffic(rest, tallies, 1, hardware)
    python = (
        _add_python(step, main.site, _between_steps(process, events.PythonWork, main) or 0) if main else 0
    )
    step_seconds = _total(step.parts())
    so_far = steps * step_seconds + _total(rest.parts())
    is_under_way = not is_finished and (loop is not None or so_far >= _MORE_THAN_SETTING_UP)
    given = total_steps(process) if main else None
    steps = given or steps
    whole_run = [*(part._replace(seconds=steps * part.seconds) for part in step.parts()), *rest.parts()]
    run = _total(whole_run)
    shown = step if main else rest
    parts = shown.parts()
    is_whole = not any(process.of(events.EarlyEnd)) and all(
        tally.event.length is not None for tally in process.of(events.ShortenedLoop)
    )
    is_whole = is_finished and (is_whole or given is not None)
    from_data = (t.event for t in process.of(events.StepsFromData) if not given)
    rough = process.compiler == "cpu" or hardware.chip.platform == "tpu"
    batch = _batch(process, main if loop else None)
    schedules = [program.kernels for program in process.programs.values() if program.kernels]
    for line, count in step.waits.items():  # After a wait the devices idle until the host has started more.
        starting = _total([part for part in step.host if part.site.location != line])
        # Without the wait, the host and the devices would still take as long as the slower of them.
        step.overheads[line] += min(count, 1) * min(starting, _total(step.device))
    return Forecast(
        step=step_seconds if main else None,
        steps=steps if main and is_whole else None,
        run=run if is_whole and parts else None,
        spread=ranges.of(parts, hardware.chip, rough),
        run_spread=ranges.of(whole_run, hardware.chip, rough),
        rough=rough,
        step_is_floor=step.unbounded_seconds > _NEGLIGIBLE * step_seconds,
        is_floor=steps * step.unbounded_seconds + rest.unbounded_seconds > _NEGLIGIBLE * run,
        flops=shown.flops,
        peak_share=shown.peak_seconds / _total(parts) if shown.flops else None,
        examples=batch and batch.rows,
        tokens=batch and batch.tokens,
        examples_from=batch.parameter if batch else "",
        host_seconds=_between_steps(process, events.HostWork, main) if main else None,
        python_seconds=python,
        compile_seconds=None if rough else sum(map(compiling.seconds, schedules)),
        price=price,
        devices=hardware.devices,
        parts=parts,
        run_parts=whole_run,
        stages=sorted(stages, key=lambda stage: -stage.calls * stage.seconds),
        gaps=list(dict.fromkeys([*step.gaps, *rest.gaps])),
        overheads=dict(step.overheads),
        waits=bool(step.waits),
        waiting_lines=tuple(step.waits),
        data_loop=next(
            (each.loop for each in from_data if loop and each.site.location == loop.location), None
        ),
        is_given=given is not None,
        so_far=so_far if is_under_way else None,
    )


def _total(parts: list[TimeShare]) -> float:
    return sum(part.seconds for part in parts)


def _eager_step(all_calls: list[_Calls], timings: Mapping[int, Timing | None]) -> _Calls | None:
    """Return an operation that a loop with no jitted step runs once at each step, if there is such a loop.

    The loop is that of the operation that takes longest in all. Most of its operations run once a step.
    """

    def seconds(calls: _Calls) -> float:
        known = ((timings.get(number or 0), count) for number, count in calls.counts.items())
        return sum(
            count * (host.dispatch(jitted=False) + (each.seconds if each else 0)) for each, count in known
        )

    repeated = [calls for calls in all_calls if sum(tally.count for tally in calls.tallies) > 1]
    heaviest = max(repeated, key=seconds, default=None)
    if heaviest is None or seconds(heaviest) < _SHARE_OF_AN_EAGER_LOOP * sum(map(seconds, all_calls)):
        return None
    looped = [calls for calls in repeated if _is_in_step(calls.tallies, 1, heaviest)]
    steps = min(statistics.multimode(calls.counts.total() for calls in looped))
    return max((calls for calls in looped if calls.counts.total() == steps), key=seconds)


def _batch(process: Process, step: _Calls | None) -> batches.Batch | None:
    """Return a step's batch, if its usual program shows which argument that is."""
    if step is not None:
        number, _ = step.counts.most_common(1)[0]
        if number is not None and number in process.programs:
            return batches.find(process, number)
    return None


def _calls(process: Process) -> dict[tuple[str, Line], _Calls]:
    """Return the calls on the accelerator, made or skipped, by function and line."""
    found: dict[tuple[str, Line], _Calls] = {}
    for tally in process.of(events.Event):
        call = tally.event
        if isinstance(call, events.Call | events.SkippedCall) and on_accelerator(call.devices):
            key = call.function, call.site.location
            calls = found.setdefault(key, _Calls(call.site, call.function, call.jitted))
            calls.counts[call.program] += tally.count
            if isinstance(call, events.Call):
                calls.tallies.append(tally)
    return found


def _traffic(process: Process) -> Iterator[list[Tally[events.Event]]]:
    """Yield the tallies of each kind of transfer, wait or sleep on each line."""
    by_line = collections.defaultdict(list)
    for tally in (*process.of(events.Traffic), *process.of(events.Sleep)):
        by_line[tally.event.kind, tally.site.location].append(tally)
    yield from by_line.values()


def _is_in_step(tallies: Sequence[Tally[events.Event]], each_step: float, main: _Calls) -> bool:
    """Return whether events come at half of the steps or more, while the main loop runs."""
    begun = min(tally.first for tally in main.tallies)
    ended = max(tally.last for tally in main.tallies)
    return (
        each_step >= _SHARE_OF_STEPS
        and any(t.last >= begun and t.first <= ended for t in tallies)
        and (sum(t.count for t in tallies) > 1)
    )


def _begins_late(tallies: Sequence[Tally[events.Event]], process: Process, loop: Loop) -> bool:
    """Return whether this began after most of the steps that ran, as in an evaluation that was forced."""
    begun = min(tally.first for tally in tallies)
    samples = ((step, process.tallies.get(step.tally)) for step in process.steps if step.time < begun)
    before = [step.number for step, tally in samples if tally and tally.site.location == loop.location]
    return max(before, default=0) > max(_SHARE_OF_STEPS * loop.steps, _WARM_UP)


def _add_calls(
    work: _Load, calls: _Calls, steps: int, process: Process, timings: Mapping[int, Timing | None]
) -> TimedCalls:
    """Add one step's share of the calls to `work`, and describe them."""
    site = calls.site
    seconds = 0.0
    loops: tuple[times.CompiledLoop, ...] = ()
    for number, count in calls.counts.items():
        share = count / steps
        program = process.programs.get(number or 0)
        known = timings.get(number or 0)
        arrays = (len(program.arguments), program.results) if program else (1, 1)
        dispatch = share * host.dispatch(*arrays, calls.jitted)
        work.host.append(TimeShare(times.HOST, site, dispatch))
        # An eager operation on small arrays has no program, and takes no longer than its launch.
        parts = known.parts if known else (TimeShare(times.LAUNCHES, site, timing.least()),)
        for part in parts:
            # An eager operation is compiled once, with the line that first ran it.
            place = part.site if part.site.file and calls.jitted else site
            work.device.append(part._replace(site=place, seconds=share * part.seconds))
        each = known.seconds if known else timing.least()
        seconds += count * each
        if known:
            work.launching.append(TimeShare(times.LAUNCHES, site, share * known.launching))
            work.flops += share * known.flops
            work.peak_seconds += share * known.peak_seconds
            if known.is_floor:
                work.unbounded_seconds += share * each
            work.gaps += [gap if gap.site.file else gap._replace(site=site) for gap in known.gaps]
            loops = known.loops
        elif calls.jitted or program:
            work.unbounded_seconds = math.inf
            work.gaps.append(TimeGap(site, times.UNREAD_PROGRAM, detail=calls.function))
        if not calls.jitted:
            work.eager_calls += share
            work.overheads[site.location] += max(dispatch, share * each)
    total = calls.counts.total()
    return TimedCalls(calls.function, site, total, seconds / total, loops)


def _add_traffic(work: _Load, tallies: list[Tally[events.Event]], steps: float, hardware: Hardware) -> None:
    """Add one step's share of a line's transfers, waits or sleeps to `work`."""
    chip = hardware.chip
    for tally in tallies:
        site = tally.site
        if not isinstance(tally.event, events.Traffic):
            work.host.append(TimeShare(times.HOST, site, tally.seconds / steps, work=times.SLEEP))
            continue
        way = direction(tally.event.source, tally.event.target)
        if way == "between_devices":  # Each of the devices that it goes to takes its part at once.
            seconds = tally.nbytes / collectives.bandwidth(chip) / (tally.event.target.count(",") + 1)
            work.device.append(TimeShare(times.COLLECTIVES, site, seconds / steps, chip.link))
        else:
            seconds = host.transfer(tally.event, tally.nbytes, chip, tally.count) + host.read(0, tally.syncs)
            # A callback holds up its program.
            side = work.device if isinstance(tally.event, events.Callback) else work.host
            side.append(TimeShare(times.HOST, site, seconds / steps))
        work.overheads[site.location] += seconds / steps
        if tally.syncs >= _SHARE_OF_STEPS * steps:
            work.waits[site.location] += tally.syncs / steps


def _between_steps(
    process: Process, kind: type[events.HostWork | events.PythonWork], step: _Calls
) -> float | None:
    """Return the usual seconds of one kind between two steps, from the most samples that there are."""
    key = step.function, step.site.location
    found = (tally for tally in process.of(kind) if (tally.event.function, tally.site.location) == key)
    best = max(found, key=lambda tally: tally.event.samples, default=None)
    return best.seconds / best.count if best else None


def _add_python(step: _Load, site: Site, seconds: float) -> float:
    """Add the Python between calls to a step, and return by how much that makes it longer.

    It is measured, so it differs a little from run to run. Where it hardly matters, it is left out.
    """
    seconds -= step.eager_calls * (host.dispatch(jitted=False) - host.dispatch())  # That is their Python.
    before = _total(step.parts())
    step.host.append(TimeShare(times.HOST, site, seconds, work=times.PYTHON))
    added = _total(step.parts()) - before
    if seconds < _LEAST_PYTHON or added < _NOTABLE_PYTHON * before:
        step.host.pop()
        return 0.0
    return added
