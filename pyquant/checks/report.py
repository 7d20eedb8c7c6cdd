"""What the verifier found, and the forms in which it is told."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ..core.registry import UNAVAILABLE
from .kernels import ANY_FORMAT, Kernel

PASSED, FAILED, INHERITED, NOT_RUNNABLE = "passed", "failed", "inherited", "not runnable"


class Failure(NamedTuple):
    case: str
    problem: str
    seed: int


class Result(NamedTuple):
    isa: str
    kernel: Kernel
    status: str
    owner: str | None  # the ISA whose code ran
    failure: Failure | None

    @property
    def message(self) -> str:
        """The failure in full, with a command that reproduces it."""
        assert self.failure
        format = "" if self.kernel.format == ANY_FORMAT else f" --format {self.kernel.format}"
        borrowed = "" if self.owner == self.isa else f" (from {self.owner})"
        options = f"--isa {self.isa}{format} --op {self.kernel.operation} --seed {self.failure.seed}"
        return (
            f"{self.kernel} on {self.isa}{borrowed}: {self.failure.problem}\n  case: {self.failure.case}\n"
            f"  pyquant verify {options}"
        )


def _cell(results: list[Result]) -> str:
    counts = Counter(f"from {r.owner}" if r.status == INHERITED else r.status for r in results)
    if len(counts) == 1:
        return next(iter(counts)).replace(FAILED, "FAILED")
    return ", ".join(f"{count} {status}" for status, count in counts.items()).replace(FAILED, "FAILED")


@dataclass(repr=False)
class Verification:
    """One result for each kernel on each ISA. It is true if `ok`."""

    results: list[Result]
    required: list[str]
    seed: int
    repeat: int
    seconds: float

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failure]

    @property
    def missing(self) -> dict[str, str]:
        """The required ISAs that did not run, and why."""
        return {isa: why for isa in self.required if (why := self._why_missing(isa))}

    def _why_missing(self, isa: str) -> str | None:
        if isa in UNAVAILABLE:
            return UNAVAILABLE[isa]
        owners: dict[str, set[str | None]] = {}
        for result in self.results:
            if result.isa == isa:
                owners.setdefault(result.kernel.format, set()).add(result.owner)
        if len(owners) > 1:  # every build has these, so they say nothing of the formats
            owners.pop(ANY_FORMAT, None)
        lacking = [format for format, names in owners.items() if names == {"scalar"} and format != ANY_FORMAT]
        if lacking and isa != "scalar":
            return f"this build leaves {', '.join(lacking)} to the scalar reference"
        if not any(isa in names for names in owners.values()):
            return "no kernel of its own was among those checked"
        return None

    @property
    def ok(self) -> bool:
        return not self.failures and not self.missing

    def __bool__(self) -> bool:
        return self.ok

    @property
    def problems(self) -> list[str]:
        missing = [f"{isa} is required, but did not run: {why}" for isa, why in self.missing.items()]
        return [result.message for result in self.failures] + missing

    @property
    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(
            f"{counts[status]} {status}" for status in (PASSED, FAILED, INHERITED, NOT_RUNNABLE)
        )
        seeds = (
            f"seed {self.seed}" if self.repeat == 1 else f"seeds {self.seed} to {self.seed + self.repeat - 1}"
        )
        return f"{'OK' if self.ok else 'FAILED'}: {tally} ({seeds}, {self.seconds:.1f} s)"

    def __repr__(self) -> str:
        return "\n".join([*self.problems, self.summary])

    def matrix(self, each_format: bool = False) -> tuple[list[str], list[list[str]]]:
        """A header and rows: an ISA a column, and an operation or one format's kernel a row."""
        rows: dict[str, dict[str, list[Result]]] = {}
        for result in self.results:
            name = str(result.kernel) if each_format else result.kernel.operation
            rows.setdefault(name, {}).setdefault(result.isa, []).append(result)
        header = ["kernel", *dict.fromkeys(result.isa for result in self.results)]
        return header, [[name, *map(_cell, cells.values())] for name, cells in rows.items()]

    def to_dict(self) -> dict[str, Any]:
        results = [
            {"isa": r.isa, **r.kernel._asdict(), "status": r.status, "owner": r.owner}
            | ({**r.failure._asdict(), "message": r.message} if r.failure else {})
            for r in self.results
        ]
        run = {"seed": self.seed, "repeat": self.repeat, "seconds": self.seconds}
        return {"ok": self.ok, **run, "missing": self.missing, "results": results}

    def to_markdown(self, each_format: bool = False) -> str:
        header, rows = self.matrix(each_format)
        table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        problems = ["", "```", *self.problems, "```"] if self.problems else []
        return "\n".join(["### pyquant verify", "", self.summary, "", *table, *problems, "", ""])

    def to_junit(self) -> str:
        suite = ElementTree.Element("testsuite", name="pyquant verify", time=f"{self.seconds:.3f}")
        for r in self.results:
            case = ElementTree.SubElement(suite, "testcase", classname=r.isa, name=str(r.kernel))
            if r.failure:
                ElementTree.SubElement(case, "failure", message=r.failure.problem).text = r.message
            elif r.status != PASSED:
                ElementTree.SubElement(case, "skipped", message=UNAVAILABLE.get(r.isa, f"from {r.owner}"))
        for isa in self.required:
            case = ElementTree.SubElement(suite, "testcase", classname=isa, name="required")
            if isa in self.missing:
                ElementTree.SubElement(case, "failure", message=self.missing[isa])
        for total, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
            suite.set(total, str(len(suite.findall(path))))
        return ElementTree.tostring(suite, encoding="unicode")
