"""`prefetch`: uploads ahead of the step. What is the same at every step goes up once, before the loop."""

import ast
import re
from collections.abc import Iterator

from jaxplace._fixes import jits, timed
from jaxplace._fixes.case import Case, Frame
from jaxplace._fixes.proposal import Proposal, Variant
from jaxplace._model import events, times
from jaxplace._source.editor import Editor
from jaxplace._source.module import Module
from jaxplace._source.tree import METADATA, Loop, last_name

FIX = "prefetch"

_UPLOADS = ("jax.device_put", "jax.numpy.asarray", "jax.numpy.array")
_NEW_ARRAY = re.compile(r"numpy\.(random\.\w+|ones|zeros|full|eye|arange|linspace|array|stack|concatenate)")
_MESSAGE = "Make and upload the next batches in a thread, while the step runs."
_CODE = "for batch in jaxplace.pipeline(batches):  # Any iterable, or a loader of Grain's or PyTorch's."


def propose(case: Case) -> Iterator[Proposal]:
    process, forecast = case.verdict.process, case.verdict.forecast
    if process is None or forecast is None:
        return
    repeated = {case.frame(tally.site.location) for tally in process.of(events.Reupload)}
    large = (tally for tally in process.of(events.Upload) if tally.nbytes >= tally.count * events.LARGE)
    uploading = {case.frame(tally.site.location) for tally in large if tally.count > 1}
    for frame, part in timed.parts(case):
        if part.kind != times.HOST or part.work or frame not in uploading or frame.loop is None:
            continue
        place = str(frame.module.path), frame.line
        editor = Editor(frame.module)
        names = list(_hoist(case, editor, frame, frame.loop)) if frame in repeated else []
        if names:
            listed = " and ".join(f"`{name.id}`" for name in names)
            variant = Variant(f"Upload {listed} once, before the loop.", (editor.change(),))
            doubts = (_doubt(case, frame.module, name) for name in names)
            proposal = Proposal(FIX, *place, 0, (variant,), seconds=part.seconds)
            yield proposal.safe_unless(next(filter(None, doubts), ""))
        elif frame not in repeated:
            seconds = part.seconds + forecast.slow_host
            yield Proposal(FIX, *place, 0, (Variant(_MESSAGE),), seconds=seconds, code=_CODE)


def _hoist(case: Case, editor: Editor, frame: Frame, loop: Loop) -> Iterator[ast.Name]:
    """Upload before the loop each variable that a line uploads and the loop leaves alone, and yield it."""
    module = frame.module
    uploads: list[ast.Name] = []
    for program in case.verdict.programs:
        # A donated array would be gone after one step, and on several devices the step chooses the sharding.
        is_plain = program.devices == 1 and not any(
            leaf.donated and not leaf.sharding for leaf in program.arguments
        )
        found = jits.call_of(case, program) if case.frame(program.site.location) == frame else None
        for leaf in program.arguments if found and is_plain else ():
            passed = found and jits.passed_as(found[1], leaf)
            if isinstance(passed, ast.Name) and not leaf.sharding and leaf.nbytes >= events.LARGE:
                uploads.append(passed)
    for call in frame.calls:
        match call:
            case ast.Call(args=[ast.Name() as name], keywords=[]) if module.callee(call) in _UPLOADS:
                uploads.append(name)
    for name in dict.fromkeys(uploads):
        if not any(module.contains(loop, each) for each in module.names.variable(name)):
            on_device = editor.new_name(f"{name.id}_on_device")
            editor.add_above(loop, [f"{on_device} = {editor.spell('jax.device_put')}({name.id})"])
            editor.replace(name, on_device)
            yield name


def _doubt(case: Case, module: Module, name: ast.Name) -> str:
    """Return why the array may change while the loop runs, or its one copy be donated."""
    variable = module.names.variable(name)
    readers = {reader for binding in variable for reader in module.names.readers(name.id, binding)}
    is_alone = all(each is name or last_name(module.parent(each)) in METADATA for each in readers)
    if not (is_alone and _is_new(module, module.origin(name)) and module is case.project.main()):
        return f"other code may change `{name.id}` while the loop runs"
    call = next(owner for owner, _ in module.above(name) if isinstance(owner, ast.Call))
    for origin in module.origins(call.func):
        transform = next(iter(getattr(origin, "decorator_list", ())), origin)
        if jits.transform_of(module, transform) != "jax.jit" or re.search(
            "donate|shard", ast.unparse(transform)
        ):
            return f"`{name.id}` may be donated, or be needed as a NumPy array"
    return ""


def _is_new(module: Module, made: ast.AST) -> bool:
    """Return whether a call gives a NumPy array that is no view of another."""
    if not (isinstance(made, ast.Call) and isinstance(made.func, ast.Attribute)):
        return False
    if made.func.attr == "astype" and not made.keywords:
        return _is_new(module, made.func.value)
    return bool(_NEW_ARRAY.fullmatch(module.callee(made) or module.callee(module.origin(made.func.value))))
