"""The findings that no sabotage of the client brings about, each planted in its book."""

import base64
import json
from contextlib import suppress

import pytest

from tools.chaos.books import KEYS, JobBook, KeyBook, LeaseBook, ObjectBook, OutputBook, contents


def found(problems):
    return list(+problems)


def test_a_watcher_that_yields_nothing():
    book = KeyBook()
    book.watching("deaf")
    book.stored(1)
    assert not book.have_all_reached(1)
    assert found(book.problems) == ["key(s) were missed by a watcher"]


def test_a_watcher_that_goes_back():
    book = KeyBook()
    book.watching("muddled")
    for revision in (2, 1):
        book.saw("muddled", revision)
    assert found(book.problems) == ["entries came twice or out of order"]


def test_a_listing_with_an_old_value():
    book = KeyBook()
    book.listed({"key": 2}, {"key": 1})
    assert found(book.problems) == ["key(s) were listed with an old value"]


def test_a_token_that_is_used_again():
    book = LeaseBook()
    for _ in range(2):
        with book.holding("key", 1):
            pass
    assert found(book.problems) == ["lease token(s) did not rise"]


def test_a_sound_job_among_the_dead_letters():
    book = JobBook(1, slack=1)
    with suppress(OSError), book.run(0):
        raise OSError
    book.buried(0)
    assert found(book.audit([0])[1]) == ["job(s) that never failed were dead letters"]


@pytest.mark.parametrize("stores_once", [True, False])
def test_a_second_dead_letter_is_a_problem_where_the_broker_can_prevent_it(stores_once):
    jobs = JobBook(18, slack=1, stores_once=stores_once)
    outputs = OutputBook(0, stores_once=stores_once, is_ordered=False)
    for book in (jobs, outputs) * 2:
        book.buried(17)
    assert found(jobs.audit([17])[1]) == ["dead letter(s) were stored twice"] * stores_once
    assert outputs.audit()[1] == ["1 dead letter(s) were stored twice, such as [17]"] * stores_once


@pytest.mark.parametrize(
    ("outputs", "is_in_order"),
    [([0, KEYS], True), ([0, KEYS, 0, KEYS], True), ([1, 0], True), ([KEYS, 0, KEYS], False)],
    ids=["in order", "again after a crash", "other keys", "overtaken"],
)
def test_order_counts_within_a_key(outputs, is_in_order):
    book = OutputBook(0, stores_once=True, is_ordered=True)
    for job in outputs:
        book.output(job)
    problem = "1 job(s) were overtaken within their key, such as [0]"
    assert book.audit()[1] == ([] if is_in_order else [problem])


def test_a_sound_job_that_a_process_gave_up():
    book = OutputBook(1, stores_once=True, is_ordered=False)
    book.buried(0)
    assert book.audit()[1] == ["1 job(s) that would have succeeded are dead letters, such as [0]"]


def test_an_object_that_is_gone():
    book = ObjectBook()
    book.changed("name", 1)
    book.audit()
    assert found(book.problems) == ["object(s) that were stored are absent"]


def test_an_object_that_nobody_stored():
    book = ObjectBook()
    book.stored(b"$O.files.M." + base64.urlsafe_b64encode(b"name"), json.dumps({"nuid": "x"}))
    book.audit()
    assert found(book.problems) == ["object(s) exist whose put failed"]


def test_an_object_that_is_cut_short():
    book = ObjectBook()
    book.read("name", contents("name", 1)[:-1])
    assert found(book.problems) == ["object(s) were read damaged"]
