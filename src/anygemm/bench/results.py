"""The results file: a heading, a record for each case, and a summary of each suite."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from anygemm.bench.case_table import CASES
from anygemm.bench.suites import SUITES, Suite
from anygemm.errors import InvalidProblem
from anygemm.files.atomic import write_atomically

Record = dict[str, Any]

# These show what the hardware, or anygemm at its best, allows. They are not another way to get the result.
_YARDSTICKS = ("copy", "fill", "budget", "prepared", "our")


def results_of(heading: Record, records: list[Record]) -> Record:
    """The content of a file."""
    summaries = [_summary(suite, ran) for suite in SUITES if (ran := records_of(suite.name, records))]
    return {**heading, "cases": records, "suites": summaries}


def records_of(suite: str, records: list[Record]) -> list[Record]:
    """Those of one suite."""
    return [record for record in records if record.get("suite") == suite]


def shape_of(record: Record) -> str:
    """What tells a case from the others of its suite: MxNxK, and where those differ too, its format and layout."""
    return str(record["case"]).removeprefix(f"{record['suite']} ")


def machine_name(results: Record) -> str:
    """The hardware in a few words."""
    machine = results["machine"]
    if results["device"] == "cuda":
        return str(machine["name"])
    name = machine["name"].replace("(R)", "").removesuffix(" Processor")
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    return f"{name}, {threads}, {machine['architecture'].upper()}"


def peer_wins(record: Record) -> bool:
    """Whether another library is faster, by enough to show in two decimals."""
    return bool(record["ratio"]) and round(record["ratio"], 2) < 1 and not record["peer"].startswith(_YARDSTICKS)


def read_results(path: Path) -> Record:
    """A file that `write_results` wrote. One from before there were suites has none."""
    try:
        stored = json.loads(path.read_bytes())
        _check_fields(stored)
        return results_of(stored, stored["cases"])
    except OSError as error:
        raise InvalidProblem(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidProblem(f"{path} is not a file that `anygemm bench --json` wrote: {reason}") from error


def write_results(path: Path, results: Record) -> None:
    """Replace the file."""
    write_atomically(path, lambda draft: draft.write_text(json.dumps(results, indent=2) + "\n"))


def check_mergeable(stored: Record, heading: Record) -> None:
    """Refuse a merge after which one heading would stand over the figures of two machines, or of two versions."""
    old, new = ({"device": each["device"], **each["machine"], **each["versions"]} for each in (stored, heading))
    for key in new:
        if key != "copy_bytes_per_second" and old.get(key, new[key]) != new[key]:
            raise InvalidProblem(
                f"cannot merge: the stored results have {key} {old[key]!r}, and this run has {new[key]!r}; "
                "run every case, or write another file"
            )


def merged(stored: Record, fresh: Record) -> Record:
    """The fresh records and the stored ones that they do not replace, in the table's order."""
    records = {record["case"]: record for record in (*stored["cases"], *fresh["cases"])}
    places = {case.name: place for place, case in enumerate(CASES[fresh["device"]])}
    ordered = sorted(records.values(), key=lambda record: places.get(record["case"], len(places)))
    return results_of({**fresh, "versions": stored["versions"] | fresh["versions"]}, ordered)


def _summary(suite: Suite, records: list[Record]) -> Record:
    """Only a whole suite gets a verdict, or leaving out the hard shapes would meet any target."""
    compared = [record for record in records if record["ratio"]]
    worst = min(compared, key=lambda record: record["ratio"], default=None)
    mean = statistics.geometric_mean(record["ratio"] for record in compared) if compared else None
    return {
        "suite": suite.name,
        "peer": worst and worst["peer"],
        "shapes": len(suite.cases),
        "compared": len(compared),
        "ratio": mean,
        "worst_ratio": worst and worst["ratio"],
        "worst_shape": worst and shape_of(worst),
        "target": suite.target,
        "meets_target": mean >= suite.target if mean and suite.target and len(compared) == len(suite.cases) else None,
    }


def _check_fields(stored: Any) -> None:
    """Those that merging and drawing rely on."""
    _expect(stored, device=str, machine=dict, versions=dict, cases=list)
    _expect(stored["machine"], name=str, architecture=str, **({} if stored["device"] == "cuda" else {"threads": int}))
    for record in stored["cases"]:
        _expect(record, case=str, ratio=int | float | None)
        if record["ratio"] is not None:
            _expect(record, peer=str)
            if not 0 < record["ratio"] < math.inf:
                raise ValueError(f"the ratio of {record['case']!r} is {record['ratio']}")


def _expect(record: Any, **types: Any) -> None:
    for key, kind in types.items():
        if not isinstance(record[key], kind):
            raise ValueError(f"{key!r} is {record[key]!r}")
