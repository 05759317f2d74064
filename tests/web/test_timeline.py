"""Where the timeline puts its bars and areas."""

from spooler.web.views.timeline import Axis, Bar, areas_of, row_of

AXIS = Axis(start=0, now=2000, end=3000)


def bar(job, start, end, kind="ended", user="ada", cpus=1, **rest):
    return Bar(kind, user, str(job), None, start, end, cpus, [0], **rest)


def test_jobs_that_share_a_card_lie_in_lanes_and_keep_theirs_past_now():
    bars = [
        bar(1, -500, 600),
        bar(2, 900, 1500, is_shared=True),
        *(bar(3, 1200, 2000, "running", is_shared=True), bar(3, 2000, 2400, "remaining", is_shared=True)),
        bar(4, 2400, float("inf"), "planned"),
    ]
    places = [(each.bar.job, each.left, each.width, each.lane, each.lanes) for each in row_of(0, bars, AXIS)]
    assert places == [
        *(("1", 0, 20, 0, 1), ("2", 30, 20, 0, 2)),
        *(("3", 40, 26.67, 1, 2), ("3", 66.67, 13.33, 1, 2), ("4", 80, 20, 0, 1)),
    ]
    assert row_of(1, bars, AXIS) == []


def test_short_jobs_of_one_user_become_one_bar_but_not_across_a_gap():
    bars = [bar(job, job, job + 1) for job in (*range(300), *range(600, 900))] + [bar(900, 900, 901, user="bo")]
    assert [(each.bar.label, each.left) for each in row_of(0, bars, AXIS)] == [
        *(("300 jobs", 0), ("300 jobs", 20), ("bo", 30))
    ]


def test_users_cpus_are_stacked_against_the_machines():
    ada, bo = areas_of([bar(1, 0, 1500, cpus=2), bar(2, 750, 9000, user="bo", cpus=4)], AXIS, cpus=8)
    assert ada.points.startswith("0.00,75.0 50.00,75.0 50.00,100.0 100.00,100.0 ")
    assert bo.points.startswith("0.00,75.0 25.00,75.0 25.00,25.0 50.00,25.0 50.00,50.0 100.00,50.0 ")
