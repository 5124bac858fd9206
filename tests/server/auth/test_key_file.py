import pytest
from hypothesis import given
from hypothesis import strategies as st

from duolane.models.errors import RateLimited, SetupError
from duolane.server.auth.grant import Grant, Rate
from duolane.server.auth.keys import Keys, parse_keys
from duolane.server.scheduling.messages import Sla

CLEAN = "admin s3cret#A=\ninfer s3cret-B models=a,team-* rate=2.5 priority=3\n"
GRANTS = {
    b"s3cret#A=": Grant("admin"),
    b"s3cret-B": Grant("infer", ("a", "team-*"), Rate(2.5, burst=3), priority=3),
}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  \t\r\n\r\n  ").encode(),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CLEAN.replace("\n", "  # Zoë's\n# admin old\n").encode(),
        CLEAN.replace("admin", "Admin").replace(",", ", ").replace("rate=", "rate = ").encode(),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_keys(saved):
    assert parse_keys(saved) == GRANTS


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("s3cret", "SCOPE KEY"),
        ("s3cret admin", "SCOPE KEY"),
        ("admin:s3cret", "SCOPE KEY"),
        ("infer models=s3cret", "SCOPE KEY"),
        ("admin #s3cret", "SCOPE KEY"),
        ('admin "s3cret"', "quotes"),
        ("admin s3crét", "ASCII"),
        ("admin first s3cret", "after the key"),
        ("infer s3cret model=a", "after the key"),
        ("infer s3cret rate=1 rate=2", "once"),
        ("infer s3cret models=", "models="),
        ("infer s3cret rate=0", "above 0"),
        ("infer s3cret rate=1,5", "above 0"),
        ("infer s3cret burst=3", "needs rate="),
        ("infer s3cret priority=-1", "whole number"),
        ("metrics s3cret models=a", "all models"),
        ("infer s3cret-1", "earlier line"),
    ],
)
def test_a_bad_line_is_named_and_never_quoted(line, mention):
    with pytest.raises(SetupError, match=f"Line 3: .*{mention}") as caught:
        parse_keys(f"admin s3cret-1\r\n\r\n{line}".encode())
    assert "s3cr" not in str(caught.value)


def test_each_key_has_an_id_of_its_own_that_outlasts_a_change_of_its_line(tmp_path):
    def ids():
        return [keys.identify({b"authorization": b"Bearer " + key}).key_id for key in GRANTS]

    (file := tmp_path / "keys").write_text(CLEAN)
    keys = Keys(file)
    before = ids()
    file.write_text(CLEAN.replace("rate=2.5", "rate=9"))
    keys.refresh()
    assert ids() == before and len(set(before)) == 2 and "s3cr" not in "".join(before)


@given(st.lists(st.integers(0, 300), max_size=80), st.integers(1, 20), st.integers(1, 5))
def test_a_rate_admits_its_burst_and_no_more_than_its_share_of_any_span(gaps_ms, per_s, burst):
    rate, now_ns, admitted = Rate(per_s, burst), 10**12, []
    for gap_ms in [0] * burst + gaps_ms:
        now_ns += gap_ms * 10**6
        try:
            rate.take(now_ns)
        except RateLimited as refusal:
            assert len(admitted) >= burst
            now_ns += refusal.details["retry_after_ms"] * 10**6
            rate.take(now_ns)
        admitted.append(now_ns)
        for count, since_ns in enumerate(reversed(admitted), 1):
            assert count <= burst + per_s * (now_ns - since_ns) / 1e9 + 1e-6


@pytest.mark.parametrize(("cap", "granted"), [(1, [0, 1, 3, 9]), (3, [0, 3, 3, 9]), (0, [0] * 4)])
def test_a_cap_only_ever_makes_a_request_less_urgent(cap, granted):
    assert [Grant(priority=cap).capped(Sla(priority=p)).priority for p in (0, 1, 3, 9)] == granted
