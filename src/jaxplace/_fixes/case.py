"""What the fixes go by: a dry run's verdict, and the source that its lines point into."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxplace._model import causes
from jaxplace._model.causes import Cause
from jaxplace._model.sites import Line
from jaxplace._model.verdict import Verdict
from jaxplace._source.module import Module
from jaxplace._source.project import Edited, Project, dotted_name
from jaxplace._source.tree import Loop, end, last_name

_WORTH_FIXING = 0.05  # Of the peak, or of the time.
_GRADIENT_TRANSFORM = re.compile(r"(?:filter_)?(?:(?:value_and_)?grad|vjp|jacrev|linearize|hessian)")


class Frame(NamedTuple):
    """A line of the user's that was on the stack when some arrays were made."""

    module: Module
    line: int

    @property
    def statement(self) -> ast.stmt | None:
        """The innermost statement that covers the line."""
        found = None
        nodes: list[ast.AST] = [*self.module.root.body]
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.stmt):
                if not node.lineno <= self.line <= end(node)[0]:
                    continue
                found = node
            nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        return found

    @property
    def function(self) -> ast.FunctionDef | None:
        """The innermost function whose body has the line."""
        statement = self.statement
        owners = (owner for owner, _ in self.module.above(statement)) if statement else ()
        return next((owner for owner in owners if isinstance(owner, ast.FunctionDef)), None)

    @property
    def loop(self) -> Loop | None:
        """The innermost loop of the line's own function that it is in."""
        statement = self.statement
        owners = self.module.around(statement) if statement else ()
        return next((owner for owner, _ in owners if isinstance(owner, Loop)), None)

    @property
    def calls(self) -> list[ast.Call]:
        """The calls that cover the line, outermost first. A stack has no columns to tell them apart."""
        return [call for call in self.module.all(ast.Call) if call.lineno <= self.line <= end(call)[0]]

    @property
    def takes_gradient(self) -> bool:
        for call in self.calls:
            for origin in [call, *self.module.origins(call.func)]:
                if isinstance(origin, ast.Call) and _GRADIENT_TRANSFORM.fullmatch(last_name(origin.func)):
                    return True
        return False


class Case:
    """A verdict, with its lines taken back to the user's own files if it is for an edited program."""

    def __init__(
        self, verdict: Verdict, project: Project, command: Sequence[str], edited: Mapping[str, Edited]
    ) -> None:
        self.verdict = verdict
        self.project = project
        self.command = command
        self._edited = edited

    def original(self, location: Line) -> Line:
        """Return the line of the user's file that a line of the dry run stands for."""
        file, line = self.project.line(location, self._edited)
        origins = self._edited[file].origins if file in self._edited else []
        return file, origins[line] if line < len(origins) else line

    def frame(self, location: Line) -> Frame | None:
        file, line = self.original(location)
        module = self.project.module(file)
        return Frame(module, line) if module else None

    def stack(self, cause: Cause) -> list[Frame]:
        """Return the frames that made a cause's arrays, outermost first."""
        frames = map(self.frame, [*cause.callers, cause.site.location])
        return list(dict.fromkeys(frame for frame in frames if frame))

    def differentiated_stack(self, cause: Cause) -> list[Frame]:
        """Return the frames of a cause from the line that takes its gradient inwards."""
        stack = self.stack(cause)
        steps = {self.frame(program.site.location) for program in self.verdict.programs if program.arguments}
        starts = [index for index, frame in enumerate(stack) if frame.takes_gradient]
        if not starts:  # A library takes the gradient, somewhere inside the step.
            starts = [index for index, frame in enumerate(stack[:-1]) if frame in steps][:1]
        return stack[starts[-1] :] if starts else stack

    def causes(self, *kinds: str) -> list[Cause]:
        return [cause for cause in self.verdict.causes if cause.cause in kinds]

    def is_worth_fixing(self, nbytes: int) -> bool:
        return nbytes >= _WORTH_FIXING * self.verdict.peak_bytes

    def is_worth_speeding_up(self, seconds: float) -> bool:
        parts = self.verdict.forecast.parts if self.verdict.forecast else []
        return seconds > _WORTH_FIXING * sum(part.seconds for part in parts)

    def modules(self) -> Iterator[Module]:
        """Yield the user's modules that the dry run's lines are in."""
        files = [program.site.file for program in self.verdict.programs]
        files += [
            program.definition.partition(" at ")[2].rpartition(":")[0] for program in self.verdict.programs
        ]
        for cause in self.verdict.causes:
            files += [file for file, _ in [*cause.callers, cause.site.location]]
        yield from filter(None, map(self.project.module, dict.fromkeys(files)))

    def mentions(self, pattern: str) -> bool:
        """Return whether the program's source or its command has a match for a regular expression."""
        texts = [*(module.source.code for module in self.imported_modules()), repr(self.command)]
        return any(re.search(pattern, text) for text in texts)

    def imported_modules(self) -> list[Module]:
        """Return those modules, the script, and all the user's modules that any of them imports."""
        found = list(dict.fromkeys(filter(None, [self.project.main(), *self.modules()])))
        for module in found:
            imported = (self.project.find(module, dotted_name(module, a))[0] for a in module.all(ast.alias))
            found += [each for each in dict.fromkeys(imported) if each and each not in found]
        return found


def is_for_gradient(cause: Cause) -> bool:
    """Return whether a cause's arrays were made by a forward pass that is being differentiated."""
    if cause.cause in (causes.ATTENTION_SCORES, causes.EXPERT_COPIES):
        return "jvp(" in cause.operation
    return cause.cause == causes.SAVED_FOR_GRADIENT


def total(found: Sequence[Cause]) -> int:
    return sum(cause.nbytes for cause in found)
