"""What could not be checked, or read, is said."""

from launching import cli, cli_json
from made_up import MadeUp

from distlog.analysis.findings.speed import straggler
from distlog.events import job


def outcomes(run, code):
    checked = cli_json("doctor", run.path, code=code)["checked"]
    return {check["code"]: check["outcome"] for check in checked}


def test_a_check_that_raises_costs_only_itself(monkeypatch):
    def fail(record, attempt):
        raise KeyError("raised on purpose")

    monkeypatch.setattr(straggler, "_comparable_groups", fail)
    run = MadeUp().raises(1, "bad shard").load()
    cause, gap = run.findings
    assert (cause.code, cause.ranks) == ("crash", [1])
    assert (gap.code, gap.summary) == ("incomplete", "the run was not checked for straggler.")
    found = outcomes(run, code=1)
    assert (found["crash"], found["straggler"], found["hang"]) == ("found", "unknown", "clear")


def test_what_a_disabled_integration_would_have_shown_is_unknown_and_no_alarm():
    run = (
        MadeUp().add(job.Integrations(disabled=["torchrec.zch"], waiting=["torchrec.itep"])).load()
    )
    assert run.findings == []
    found = outcomes(run, code=0)
    assert (found["zch_overflow"], found["eviction_churn"]) == ("unknown", "unknown")
    assert "not checked: zch_overflow and eviction_churn, since torchrec.zch is" in cli(
        "doctor", run.path
    )


def test_doctor_points_to_the_rule_of_what_it_found():
    failed = MadeUp().raises(1, "bad shard").load()
    assert "docs/findings.md#crash\n" in cli("doctor", failed.path, code=1)
    assert "findings.md" not in cli("doctor", MadeUp().load().path)


def test_events_that_cannot_be_decoded_are_counted():
    made = MadeUp()
    for rank in made.ranks:
        made.spool(rank).write("torchrec.pipeline", {"name": 7}, None, True)
    made.spool(1).write("torch.tensors", {"tensors": "<cut: 9 items>"}, 0, True)
    [gap] = made.load().findings
    assert (gap.code, gap.ranks) == ("incomplete", [0, 1])
    assert gap.summary == "the record lacks 3 events that cannot be decoded."
