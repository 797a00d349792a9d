"""The findings that no sabotage of the client brings about, each planted in its book."""

import base64
import json
from contextlib import suppress

from tools.chaos.books import JobBook, KeyBook, LeaseBook, ObjectBook, contents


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
