"""The searches over releases and over parts of a program."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from repromatrix.driver.releases.search import boundaries, search
from repromatrix.driver.shrinking import most_that_work, shrink

histories = st.lists(
    st.sampled_from(["clean", "clean", "wrong", "crash", None]), min_size=2, max_size=30
)


def run(history, anchors, cheap=()):
    probed = []

    def probe(releases):
        probed.extend(releases)
        return [history[release] for release in releases]

    order = range(len(history))
    found = boundaries(
        order, search(order, [0, order[-1], *anchors], probe, lambda release: release in cheap)
    )
    assert len(probed) == len(set(probed))
    return found, probed


@given(histories, st.data())
def test_every_boundary_is_true_and_spans_only_untestable_releases(history, data):
    indices = st.sets(st.integers(0, len(history) - 1))
    found, probed = run(history, data.draw(indices), data.draw(indices))
    for boundary in found:
        before, after = history[boundary.before], history[boundary.after]
        assert None not in (before, after)
        assert before != after
        assert boundary.untested == list(range(boundary.before + 1, boundary.after))
        assert all(history[release] is None and release in probed for release in boundary.untested)
        assert (boundary.change == "changed") == ("clean" not in (before, after))


@given(histories, st.data())
def test_no_change_between_two_anchors_is_missed_however_often_it_flips(history, data):
    anchors = sorted(data.draw(st.sets(st.integers(0, len(history) - 1))))
    found, _ = run(history, anchors)
    for left, right in itertools.pairwise(a for a in anchors if history[a] is not None):
        assert history[left] == history[right] or any(
            left <= b.before and b.after <= right for b in found
        )


@given(st.integers(1, 199))
def test_one_change_is_found_by_halving(change):
    found, probed = run(["wrong"] * change + ["clean"] * (200 - change), [])
    assert [(b.after, b.change) for b in found] == [(change, "fixed")]
    assert len(probed) <= 10


def test_an_untestable_end_moves_inwards():
    found, _ = run([None, None, "wrong", None, "clean", None], [])
    assert [(b.before, b.after, b.untested) for b in found] == [(2, 4, [3])]


@given(
    st.integers(1, 120).flatmap(
        lambda size: st.tuples(st.just(size), st.sets(st.integers(0, size - 1), max_size=5))
    )
)
def test_shrinking_finds_exactly_the_items_that_matter(case):
    size, needed = case
    found = shrink(
        range(size),
        lambda candidates: next((c for c in candidates if needed <= set(c)), None),
        least=0,
    )
    assert found == sorted(needed)
    assert most_that_work(range(size), needed.isdisjoint) == sorted(set(range(size)) - needed)
