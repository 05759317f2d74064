"""Where the timeline puts its bars and areas."""

from spooler.model import api
from spooler.model.status import seconds_of, timestamp
from spooler.web.views.server import opening_among
from spooler.web.views.timeline import Axis, Bar, areas_of, row_of

AXIS = Axis(start=0, now=2000, end=3000)


def bar(job, start, end, kind="ended", user="ada", **rest):
    return Bar(kind, user, str(job), None, start, end, 1, [0], **rest)


def test_jobs_that_share_a_card_lie_in_lanes_and_keep_theirs_past_now():
    bars = [
        bar(1, -500, 600),
        bar(2, 900, 1500, share=0.5),
        *(bar(3, 1200, 2000, "running", share=0.5), bar(3, 2000, 2400, "remaining", share=0.5)),
        bar(4, 2400, float("inf"), "planned"),
    ]
    places = [(each.bar.job, each.left, each.width, each.lane, each.lanes) for each in row_of(0, bars, AXIS)[0]]
    assert places == [
        *(("1", 0, 20, 0, 1), ("2", 30, 20, 0, 2)),
        *(("3", 40, 26.67, 1, 2), ("3", 66.67, 13.33, 1, 2), ("4", 80, 20, 0, 1)),
    ]
    assert row_of(1, bars, AXIS) == ([], [])


def test_short_jobs_of_one_user_become_one_bar_but_not_across_a_gap():
    bars = [bar(job, job, job + 1) for job in (*range(20), *range(600, 620))] + [bar(620, 620, 621, user="bo")]
    assert [(each.bar.label, each.left) for each in row_of(0, bars, AXIS)[0]] == [
        *(("20 jobs", 0), ("20 jobs", 20), ("bo", 20.67))
    ]


def test_tasks_of_one_sweep_become_one_bar_unless_they_share_the_card():
    tasks = [bar(f"7.{task}", 100 * task, 100 * task + 100) for task in range(3)] + [bar("8.0", 300, 400)]
    sweep, other = (each.bar for each in row_of(0, tasks, AXIS)[0])
    assert (sweep.job, sweep.count, sweep.end, other.job) == ("7", 3, 300, "8.0")
    assert sweep.in_words.startswith("Job 7 of ada: 3 tasks, ")
    assert len(row_of(0, [bar(f"7.{task}", 0, 100, share=0.5) for task in range(2)], AXIS)[0]) == 2
    endless = [bar("7.0", 2000, 2100, "planned"), bar("7.1", 2100, float("inf"), "planned")]
    assert row_of(0, endless, AXIS)[0][0].bar.in_words.endswith("with no known end")


def test_attempt_that_has_just_started_has_its_label_on_its_rest():
    for start, labelled in ((1990, "remaining"), (1000, "running")):
        placed = row_of(0, [bar(1, start, 2000, "running"), bar(1, 2000, 3000, "remaining")], AXIS)[0]
        assert [each.bar.kind for each in placed if each.has_label] == [labelled]


def test_very_many_short_jobs_become_an_area_of_each_users_share_of_the_card():
    bars = [bar(job, job, job + 1, user="bo" if job % 2 else "ada") for job in range(1500)] + [bar(0, 1500, 1800)]
    (long,), (ada, bo) = row_of(0, bars, AXIS)
    assert long.left == 50 and ada.points.startswith("0.00,50 50.00,50 ") and bo.points.startswith("0.00,0 50.00,0 ")


def test_users_cpus_are_stacked_against_the_machines():
    ada, bo = areas_of([(bar(1, 0, 1500), 2), (bar(2, 750, 9000, user="bo"), 4)], AXIS, capacity=8)
    assert ada.points.startswith("0.00,75 50.00,75 50.00,100 100.00,100 ")
    assert bo.points.startswith("0.00,75 25.00,75 25.00,25 50.00,25 50.00,50 100.00,50 ")


def test_card_is_free_in_its_first_gap_of_over_a_minute_and_only_until_the_maintenance():
    def opening(*minutes, maintenance=(), known_until=None):
        def stamp(minute):
            return None if minute is None else timestamp(minute * 60)

        runs = [api.PlannedRun(start=stamp(start), end=stamp(end), is_predicted=True) for start, end in minutes]
        windows = [(stamp(start), stamp(end), "") for start, end in maintenance]
        found = opening_among(runs, api.Planned(maintenance=windows, known_until=stamp(known_until)), now=600)
        return found and tuple(at and seconds_of(at) / 60 for at in (found.at, found.until))

    assert opening() == (None, None)
    assert opening((30, 40)) == (None, 30)
    assert opening((0, 20), (20.5, 30), (50, 60)) == (30, 50)
    assert opening((0, 20), (50, 60), maintenance=[(40, 50)]) == (20, 40)
    assert opening((0, 40), maintenance=[(40, 50)]) == (50, None)
    assert opening((0, None)) is opening((0, 20), known_until=15) is opening(maintenance=[(5, None)]) is None
